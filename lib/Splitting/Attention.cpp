#include "Splitting/Attention.h"

#include <numeric>

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
namespace {

/// The axes of its tensors. Its first operands are the query, the key and the value.
constexpr int64_t kSamples = 0, kPositions = 1, kHeads = 2;

bool isKeyOrValue(int slot) { return slot == 1 || slot == 2; }

int64_t sharersOf(AttentionOp op) {
  return shapeOf(op.getQuery())[kHeads] / shapeOf(op.getKey())[kHeads];
}

bool canSplitQueries(AttentionOp op) {
  ScoresAttr scores = op.getScores();
  return scores.getAhead() >= scores.getKeys() - 1 &&
         scores.getBehind() >= scores.getQueries() - 1 && !scores.getRelative() &&
         !op.getSegments() && !op.getDropoutKeys();
}

/// Each head of the rank's queries is in a run of them that reads one head of these.
Value keysOfOwnHeads(Resharder &ranks, Value keys, Distribution heads, int64_t sharers) {
  if (sharers % heads.period() == 0)
    return keys;
  nn::Builder &b = ranks.b;
  int64_t run = std::gcd(heads.unit, sharers), own = ranks.axis.countOf(heads) * heads.unit / run;
  int64_t entries = heads.period() / sharers;
  Type element = b.builder.getI64Type();
  Value first = b.mul(
      b.add(b.positions(own, 0, element), b.mul(ranks.position(element), static_cast<double>(own))),
      static_cast<double>(run));
  Value index = b.div(first, b.fullLike(first, static_cast<double>(sharers)));
  index = b.binary(BinaryKind::Min, index, b.fullLike(index, static_cast<double>(entries - 1)));
  ArrayRef<int64_t> shape = shapeOf(keys);
  Value chosen = b.gather(
      b.reshape(keys, {shape[0], shape[1], shape[2] / entries, entries, shape[3]}), index, 3);
  return b.reshape(chosen, {shape[0], shape[1], shape[2] / entries * own, shape[3]});
}

/// A pair of keys for each sample and head, moved on to where that head's counters started.
Value keysOfEachHead(nn::Builder &b, AttentionOp op, Value keys) {
  ScoresAttr scores = op.getScores();
  int64_t matrices = scores.getDropout().getMatrices();
  SmallVector<int32_t> offsets;
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    RandomRow row = RandomRow{}.after(matrix * scores.getQueries() * scores.getKeys());
    offsets.append({static_cast<int32_t>(row.counter), static_cast<int32_t>(row.secondKey)});
  }
  Value moved = b.add(
      b.reshape(keys, {sizeOf(keys) / 2, 1, 2}),
      b.constant(DenseElementsAttr::get(typeOf(keys).clone({1, matrices, 2}), ArrayRef(offsets))));
  return b.reshape(moved, {scores.getSamples(), 1, shapeOf(op.getQuery())[kHeads], 2});
}

} // namespace

SmallVector<Strategy, 1> splitAttention(AttentionOp op, int slot, Distribution split,
                                        const RankAxis &axis) {
  Value tensor = slot == kResultSlot ? op.getResult() : op->getOperand(slot);
  if (rankOf(tensor) != 4)
    return {};
  std::optional<int64_t> along = axisOf(tensor, split);
  bool isPacked = op.getQuerySpans() || op.getKeySpans();
  if (!along || *along > kHeads || (*along != kHeads && isPacked) ||
      (*along == kSamples && axis.pads(split)) ||
      (*along == kPositions && (slot > 0 || !canSplitQueries(op))))
    return {};
  int64_t sharers = *along == kHeads ? sharersOf(op) : 1;
  Distribution positions =
      split.scaled(isKeyOrValue(slot) ? sharers : 1, innerSize(tensor, *along));
  bool splitsKeys = *along != kPositions && positions.unit % sharers == 0;
  if (!splitsKeys && positions.period() % sharers != 0 && sharers % positions.period() != 0)
    return {};
  Strategy strategy(op);
  strategy.result = positions.scaled(innerSize(op.getResult(), *along), 1);
  for (auto [number, operand] : llvm::enumerate(op->getOperands())) {
    bool isKey = isKeyOrValue(static_cast<int>(number));
    bool follows = isKey ? splitsKeys
                   : rankOf(operand) == 4
                       ? *along != kPositions || number == 0 || (number == 3 && op.getBias())
                       : *along == kSamples && operand == op.getSegments();
    if (follows)
      strategy.operands[number] = positions.scaled(innerSize(operand, *along), isKey ? sharers : 1);
  }
  if (!splitsKeys && *along == kHeads)
    strategy.method = Strategy::Method::WholeKeys;
  return {strategy};
}

Value buildAttention(Resharder &ranks, AttentionOp op, const Strategy &strategy,
                     SmallVector<Value> operands) {
  nn::Builder &b = ranks.b;
  int64_t along = axisOf(op.getResult(), strategy.result).value();
  Distribution positions = strategy.result.scaled(1, innerSize(op.getResult(), along));
  if (strategy.method == Strategy::Method::WholeKeys)
    for (Value &keys : MutableArrayRef(operands).slice(1, 2))
      keys = keysOfOwnHeads(ranks, keys, positions, sharersOf(op));
  ScoresAttr old = op.getScores();
  DropoutAttr dropout = old.getDropout();
  for (OpOperand &operand : op.getDropoutKeysMutable()) {
    Value &keys = operands[operand.getOperandNumber()];
    keys = keysOfEachHead(b, op, keys);
    keys = ranks.reshard(keys, keys, {}, {positions.scaled(innerSize(keys, along), 1)});
    keys = b.reshape(keys, {sizeOf(keys) / 2, 2});
    dropout = DropoutAttr::get(op.getContext(), 1, dropout.getStream(), dropout.getThreshold(),
                               dropout.getScale());
  }
  Shape shape = ranks.axis.localShape(op.getResult(), strategy.result);
  int64_t samples = along == kSamples ? shape[kSamples] : old.getSamples();
  int64_t queries = along == kPositions ? shape[kPositions] : old.getQueries();
  auto copy = cast<AttentionOp>(b.builder.clone(*op));
  copy->setOperands(operands);
  copy.setScoresAttr(ScoresAttr::get(op.getContext(), samples, queries, old.getKeys(),
                                     old.getScale(), old.getBehind(), old.getAhead(), old.getCap(),
                                     old.getSafe(), old.getLeaks(), old.getFills(),
                                     old.getRelative(), dropout));
  copy.getResult().setType(typeOf(op.getResult()).clone(shape));
  copy.getStatistics().setType(typeOf(op.getResult()).clone({2, samples, shape[kHeads], queries}));
  return copy.getResult();
}

} // namespace gpipe
