// Works back from each attention, and from the logits, and computes what they read for a step's
// rows.

#include "Batching/Rebatch.h"
#include "Generation/Decoder.h"
#include "Lengths/OpsOnRows.h"
#include "Lengths/PackedRows.h"
#include "PassErrors.h"
#include "Passes.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
#define GEN_PASS_DEF_DERIVEGENERATIONPASS
#include "gpipe/Passes.h.inc"

namespace {

class StepDeriver {
public:
  StepDeriver(ModelOp model, const DeriveGenerationPassOptions &options)
      : model(model), decoder(model), slots(options.slots) {
    if (options.cacheTokens > 0 && options.cacheTokens < decoder.length)
      throw Error("--cache-tokens must hold one request's context of ", decoder.length, " tokens");
    mlir::Builder b(model);
    // Each slot may decode in a step, which should leave room for a prompt.
    auto rows = static_cast<int64_t>(llvm::alignTo(
        std::min(std::max(options.rows, 2 * slots), slots * decoder.length), kRowQuantum));
    // A single row would leave the routines no loop to cut.
    for (int64_t capacity : {rows, std::max<int64_t>(slots, 2)})
      packings.push_back(PackingAttr::get(b.getContext(), decoder.length, capacity, 0, 0, 0,
                                          /*exact=*/true, false, false, 1, b.getArrayAttr({}),
                                          b.getArrayAttr({})));
    int64_t pages = std::min(pagesFor(std::max(options.cacheTokens, decoder.length)),
                             slots * pagesFor(decoder.length));
    generation = GenerationAttr::get(b.getContext(), decoder.length, slots, pages,
                                     decoder.tokens.getNameAttr());
  }

  void run() {
    // In the model's order, so that the recursion is only one layer deep.
    for (AttentionOp attention : llvm::to_vector(model.getOps<AttentionOp>()))
      if (decoder.followsTokens(attention.getResult()))
        cache(attention);
    Value logits = decoder.logits.getValue();
    int64_t words = shapeOf(logits).back(), rows = capacityOf(kSampledRows);
    Value sampled = rowsOf(logits, {{0, words, decoder.length}}, kSampledRows);
    nn::Builder b(decoder.logits);
    b.location = logits.getLoc();
    Value tokens = b.make<SampleOp>(
        RankedTensorType::get(rows, b.builder.getI64Type()), b.reshape(sampled, {rows, words}),
        input(concat(names::kRowDraws, kSampledRows), {rows, kDrawWords}, 32));
    b.create<OutputOp>(StringRef(names::kNewTokens), tokens, b.builder.getI64IntegerAttr(0));
    decoder.logits.erase();
    eraseDeadOps(*model.getBody());
    kPackings.set(model, b.builder.getArrayAttr({packings[kAllRows], packings[kSampledRows]}));
    kGeneration.set(model, generation);
  }

private:
  int64_t capacityOf(int packing) const { return packings[packing].getCapacity(); }

  InputOp input(std::string_view name, ArrayRef<int64_t> shape, int bits) {
    InputOp &known = inputs[name];
    auto b = OpBuilder::atBlockBegin(model.getBody());
    if (!known)
      known = b.create<InputOp>(
          b.getUnknownLoc(), RankedTensorType::get(shape, b.getIntegerType(bits)),
          InputSource::Packing, StringRef(name), b.getI64IntegerAttr(0), IntegerAttr());
    return known;
  }
  InputOp rowInput(std::string_view kind, int packing) {
    return input(concat(kind, packing), capacityOf(packing), 64);
  }

  /// Rows are made out of the model's order, so each needs its own `PackedRows`.
  PackedRows packedRows(int packing) const { return {model, packing, packings[packing]}; }

  [[noreturn]] static void refuseMixing(Operation *op) {
    throw Error("--generate needs a model whose positions meet only in causal attention, and ",
                describe(op), " mixes them in another way");
  }

  /// For what all rows of a step share.
  void checkIsShared(Value value, Operation *reader) const {
    if (decoder.followsTokens(value))
      refuseMixing(viewedTensor(value).getDefiningOp() == decoder.tokens
                       ? reader
                       : viewedTensor(value).getDefiningOp());
    if (InputOp other = decoder.otherInputOf(value))
      throw Error("--generate takes further inputs only as the keys of cross-attention, and ",
                  describe(reader), " reads ", quote(other.getName()),
                  " in another way; fix it with --constant, or leave it out of the model");
  }

  /// Null unless `op` makes each position from one position of its operands.
  Value repeat(nn::Builder &b, Operation *op, TokenRead read, int packing) {
    std::optional<SmallVector<TokenRead>> reads = readsOfTokens(op, read.strides, 1);
    if (auto gemm = dyn_cast<MatmulOp>(op); gemm && !reads)
      return multiplyColumns(b, gemm, read, packing);
    if (!reads || isa<ConvOp>(op))
      return {};
    bool movesPositions = llvm::any_of(*reads, [&](TokenRead own) {
      return !own.strides.isAbsent() && own.strides.length != read.strides.length;
    });
    // A table may be longer than the sample.
    if (movesPositions && (!isa<SliceOp>(op) || decoder.followsTokens(op->getResult(0))))
      return {};

    SmallVector<Value> rows;
    for (auto [operand, own] : llvm::zip_equal(op->getOperands(), *reads)) {
      own.shift += read.shift;
      if (!own.strides.isAbsent()) {
        rows.push_back(rowsOf(operand, own, packing));
        continue;
      }
      checkIsShared(operand, op);
      rows.push_back(isa<GatherOp, MatmulOp>(op) ? Value()
                                                 : packedRows(packing).pack(b, operand, {}, 0));
    }
    if (auto gemm = dyn_cast<MatmulOp>(op))
      return multiplyRows(b, gemm, rows);
    if (auto gather = dyn_cast<GatherOp>(op))
      return gatherRows(b, gather, rows);
    return repeatOnRows(b, op, read.strides, 1, rows);
  }

  /// A rotary embedding's angles are a product with a column for each position.
  Value multiplyColumns(nn::Builder &b, MatmulOp gemm, TokenRead read, int packing) {
    ArrayRef<int64_t> lhs = shapeOf(gemm.getLhs());
    if (read.strides.position != 1 || shapeOf(gemm).back() != read.strides.length ||
        product(lhs.drop_back(2)) != 1)
      return {};
    checkIsShared(gemm.getLhs(), gemm);
    return b.matmul(
        b.reshape(rowsOf(gemm.getRhs(), read, packing), {capacityOf(packing), lhs.back()}),
        b.swapLastAxes(b.reshape(gemm.getLhs(), lhs.take_back(2))));
  }

  Value tokensOfRows(nn::Builder &b) {
    InputOp tokens = rowInput(names::kRowTokens, kAllRows);
    tokens.setEntriesAttr(decoder.tokens.getEntriesAttr());
    tokens.setLookupAttr(decoder.tokens.getLookupAttr());
    return b.cast(tokens, elementOf(decoder.tokens));
  }

  Value makeRows(nn::Builder &b, Value value, TokenRead read, int packing) {
    Operation *op = value.getDefiningOp();
    if (packing == kSampledRows && decoder.followsTokens(value) && !isView(op) &&
        (op == decoder.tokens || known.contains(keyOf(value, read, kAllRows))))
      return packedRows(kAllRows).lookUp(b, rowsOf(value, read, kAllRows),
                                         rowInput(names::kRowSources, kSampledRows));
    if (op == decoder.tokens)
      return tokensOfRows(b);
    if (Value rows = value == op->getResult(0) ? repeat(b, op, read, packing) : nullptr)
      return rows;
    if (decoder.followsTokens(value))
      refuseMixing(op);
    checkIsShared(value, *value.user_begin());
    return packedRows(packing).pack(b, value, read.strides, read.shift);
  }

  using Key = std::tuple<Value, int64_t, int64_t, int>;
  static Key keyOf(Value value, TokenRead read, int packing) {
    return {value, read.strides.position, read.shift, packing};
  }

  /// For each row of a packing, what `value` has at that row's position.
  Value rowsOf(Value value, TokenRead read, int packing) {
    if (Value rows = known.lookup(keyOf(value, read, packing)))
      return rows;
    // Launches then come in the model's order, by which the step follows the other programs' cuts.
    nn::Builder b(value.getDefiningOp());
    b.builder.setInsertionPointAfterValue(value);
    if (Value all = known.lookup(keyOf(value, read, kAllRows));
        all && value.getDefiningOp()->isBeforeInBlock(all.getDefiningOp()))
      b.builder.setInsertionPointAfterValue(all);
    Value rows = b.reshape(makeRows(b, value, read, packing),
                           packedShape(value, read.strides, 1, capacityOf(packing)));
    return known[keyOf(value, read, packing)] = rows;
  }

  void checkCanCache(AttentionOp attention, bool isCross) const {
    ScoresAttr scores = attention.getScores();
    if (!isCross && scores.getAhead() > 0)
      throw Error("--generate needs a causal model, and the attention at ", describe(attention),
                  " lets a position see later ones");
    if (scores.getSamples() != 1 || scores.getDropout() || scores.getQueries() != decoder.length ||
        (!isCross && scores.getKeys() != decoder.length))
      refuseMixing(attention);
    if (int64_t depth = std::max(shapeOf(attention.getKey())[3], shapeOf(attention.getValue())[3]);
        depth > kDeepestCachedHead)
      throw Error("--generate takes heads of at most ", kDeepestCachedHead,
                  " elements, and those at ", describe(attention), " have ", depth);
    for (Value table : {Value(attention.getBias()), Value(attention.getSegments())})
      if (table)
        checkIsShared(table, attention);
  }

  void cache(AttentionOp attention) {
    Value mask = attention.getMask();
    bool isCross = !decoder.followsTokens(attention.getKey()) &&
                   !decoder.followsTokens(attention.getValue()) &&
                   !(mask && decoder.followsTokens(mask));
    checkCanCache(attention, isCross);
    nn::Builder b(attention);
    b.builder.setInsertionPointAfter(attention);
    int64_t rows = capacityOf(kAllRows), heads = shapeOf(attention.getQuery())[2];
    auto headsOf = [&](Value whole) {
      return b.reshape(rowsOf(whole, {samplesFirst(whole)}, kAllRows),
                       {1, rows, shapeOf(whole)[2], shapeOf(whole)[3]});
    };
    Value query = headsOf(attention.getQuery());
    Value key = isCross ? attention.getKey() : headsOf(attention.getKey());
    Value value = isCross ? attention.getValue() : headsOf(attention.getValue());
    // Only the mask's first row counts, since no key outside the structure is read.
    if (mask && isCross)
      mask = b.transpose(b.slice(mask, 1, 0, 1), {0, 3, 2, 1});
    else if (mask)
      mask = b.reshape(b.slice(rowsOf(mask, {{0, 1, decoder.length}}, kAllRows), 2, 0, 1),
                       {1, rows, heads, 1});
    Value pages = isCross ? input(names::kEncodedSlot, 1, 32)
                          : input(names::kPageTable, {slots, pagesFor(decoder.length)}, 32);
    Value whole = attention.getResult();
    Value result = b.make<CachedAttentionOp>(
        typeOf(whole).clone({1, rows, heads, shapeOf(whole)[3]}), query, key, value,
        attention.getBias(), mask, attention.getSegments(), rowInput(names::kRowSlots, kAllRows),
        rowInput(names::kRowPositions, kAllRows), pages, Value(), attention.getScores(), isCross);
    known[keyOf(whole, {samplesFirst(whole)}, kAllRows)] =
        b.reshape(result, packedShape(whole, samplesFirst(whole), 1, rows));
  }

  ModelOp model;
  Decoder decoder;
  int64_t slots;
  SmallVector<PackingAttr, 2> packings;
  GenerationAttr generation;
  llvm::StringMap<InputOp> inputs;
  DenseMap<Key, Value> known;
};

struct DeriveGeneration : impl::DeriveGenerationPassBase<DeriveGeneration> {
  using Base::Base;

  void runOnOperation() override {
    ModelOp model = getOperation();
    if (model.getSymName() != StringRef(names::kGenerate) || kGeneration.isOn(model))
      return markAllAnalysesPreserved();
    auto derive = [&] {
      if (model.getMicroBatchSize() != 1 || slots < 1 || rows < 1)
        throw Error(
            "generation is derived from one sample, for a positive number of slots and rows");
      StepDeriver(model, {slots, rows, cacheTokens}).run();
    };
    if (failed(diagnoseErrors(model, derive)))
      signalPassFailure();
  }
};

} // namespace
} // namespace gpipe
