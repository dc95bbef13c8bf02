// Computes each region on packed rows. The result is right at its full shapes too: rows beyond the
// live ones repeat a live one, no result reads them, and their gradients are zero.

#include "Batching/BatchStrides.h"
#include "Lengths/Demands.h"
#include "Lengths/OpsOnRows.h"
#include "Lengths/PackedRows.h"
#include "Passes.h"

#include "llvm/Support/SaveAndRestore.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_PACKPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// Enough rows that the weights' gradient is not bound by memory, nor a chunk by its launches. A
/// chunk's logits and their gradient take no more than the weights, their gradient and Adam's
/// state.
int64_t chunkRowsFor(const Region &region, int64_t rows, int64_t tensorRanks) {
  constexpr int64_t kFewestRows = 256, kEnoughRows = 2048, kFewestLogits = 8 << 20;
  int64_t most = kFewestRows;
  for (MatmulOp head : region.heads) {
    // Quantised weights have no gradient, and are a sign that memory is short.
    bool isQuantized = kEncoding.isOn(viewedTensor(head.getRhs()).getDefiningOp());
    most = std::max(
        {most, std::min(3 * shapeOf(head.getLhs()).back(), kEnoughRows / (isQuantized ? 4 : 1)),
         kFewestLogits / shapeOf(head).back()});
  }
  int64_t chunks = region.heads.empty() || region.mixes ? 1 : llvm::divideCeilSigned(rows, most);
  return static_cast<int64_t>(
      llvm::alignTo(llvm::divideCeilSigned(rows, chunks), kRowQuantum * tensorRanks));
}

/// Says in the IR that a cross-entropy ignores the rows without a label.
void showIgnoredRows(ModelOp model) {
  for (auto loss : llvm::to_vector(model.getOps<CrossEntropyOp>())) {
    if (std::cmp_less_equal(sizeOf(loss.getLoss()), model.getMicroBatchSize()))
      continue;
    nn::Builder b(loss);
    b.builder.setInsertionPointAfter(loss);
    Value kept = b.keepIf(b.compare(Predicate::Ge, loss.getLabels(), 0), loss.getLoss());
    if (auto select = kept.getDefiningOp<SelectOp>())
      loss.getLoss().replaceAllUsesExcept(select, select);
  }
}

class Packer {
public:
  Packer(ModelOp model, int64_t tensorRanks, int64_t contextRanks)
      : model(model), tensorRanks(tensorRanks), contextRanks(contextRanks),
        samples(model.getMicroBatchSizeAttr().getInt()), demands(model) {}

  void run() {
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(*model.getBody())))
      visit(op);
    for (const auto &[uses, whole] : replacements)
      for (OpOperand *use : uses)
        if (packed.contains(use->get())) // Or else it has been given its tokens already.
          use->set(whole);
    eraseDeadOps(*model.getBody());
    if (!packings.empty())
      kPackings.set(model, ArrayAttr::get(model.getContext(), packings));
  }

private:
  PackedRows &rowsOf(int number) {
    if (auto found = rows.find(number); found != rows.end())
      return found->second;
    const Region &region = demands.region(number);
    llvm::SetVector<Attribute> keys;
    for (auto [own, queries] : region.keys)
      keys.insert(KeysAttr::get(model.getContext(), own.getMask(),
                                demands.rootOf(queries) == number, own.getCausal(),
                                own.getIsLocal(), own.getLeaks()));
    int64_t most = samples * (region.length + 2 * region.margin);
    // Each rank of the context axis has whole chunks.
    chunkRows[number] =
        chunkRowsFor(region, llvm::divideCeilSigned(most, contextRanks), tensorRanks);
    int64_t chunk = chunkRows[number] * contextRanks;
    mlir::Builder b(model);
    auto packing = PackingAttr::get(
        model.getContext(), region.length, llvm::divideCeilSigned(most, chunk) * chunk,
        region.before, region.after, region.margin, !region.mixes, region.fromStart,
        region.hasSteps, tensorRanks * contextRanks, b.getArrayAttr(region.needs.getArrayRef()),
        b.getArrayAttr(keys.getArrayRef()));
    packings.push_back(packing);
    return rows.try_emplace(number, model, static_cast<int>(packings.size()) - 1, packing)
        .first->second;
  }

  /// The tokens of `value` that `read` names, in the rows of `region`.
  Value fetch(nn::Builder &b, Value value, TokenRead read, int region) {
    TokenStrides at = read.strides;
    std::tuple key(value, at.sample, at.position, read.shift, region);
    if (Value known = fetched.lookup(key))
      return known;
    Operation *op = value.getDefiningOp();
    llvm::SaveAndRestore location(b.location, op->getLoc());
    std::optional<Demand> own = at.hasTokens(samples) ? demands.of(value) : std::nullopt;
    std::optional<SmallVector<TokenRead>> reads =
        isView(op) && at.hasTokens(samples) ? readsOfTokens(op, at, samples) : std::nullopt;
    Value result;
    if (reads) {
      reads->front().shift += read.shift;
      result =
          repeatOnRows(b, op, at, samples, fetch(b, op->getOperand(0), reads->front(), region));
    } else if (own) {
      result =
          rowsOf(region).repack(b, packed.at(value), rowsOf(own->region), at.length, read.shift);
    } else {
      result = rowsOf(region).pack(b, value, at, read.shift);
    }
    return fetched[key] = result;
  }

  Value packMatmul(nn::Builder &b, MatmulOp gemm, ArrayRef<Value> x, int region) {
    Value product = multiplyRows(b, gemm, x);
    if (int64_t chunk = chunkRows.at(region);
        !x[1] && chunk < rowsOf(region).capacity &&
        llvm::is_contained(demands.region(region).heads, gemm))
      kChunkRows.set(product.getDefiningOp(), b.builder.getI64IntegerAttr(chunk));
    return product;
  }

  /// The rows are one long sequence, and the margins keep the samples apart.
  Value packConvolution(nn::Builder &b, ConvOp conv, TokenRead read, int region) {
    PackedRows &own = rowsOf(region);
    int64_t half = halfWindowOf(conv), dilation = conv.getWindow().getDilations()[0];
    read.shift += half;
    Value x =
        own.keepWithin(b, fetch(b, conv.getInput(), read, region), read.shift, read.strides.length);
    int64_t taps = 2 * half / dilation + 1;
    Value filter = b.pad(conv.getFilter(), 1, 0, taps - shapeOf(conv.getFilter())[1]);
    return b.make<ConvOp>(typeOf(conv).clone({1, own.capacity, shapeOf(conv).back()}),
                          b.reshape(x, {1, own.capacity, shapeOf(x).back()}), filter,
                          WindowAttr::get(conv.getContext(), taps, 1, dilation, half),
                          conv.getGroups());
  }

  Value packOp(nn::Builder &b, Operation *op, const Demand &demand) {
    SmallVector<TokenRead> reads = readsOfTokens(op, demand.strides, samples).value();
    if (auto conv = dyn_cast<ConvOp>(op))
      return packConvolution(b, conv, reads.front(), demand.region);
    SmallVector<Value> x;
    for (auto [operand, read] : llvm::zip_equal(op->getOperands(), reads))
      x.push_back(read.strides.isAbsent() && isa<GatherOp, MatmulOp, RoutedMatmulOp>(op)
                      ? Value()
                      : fetch(b, operand, read, demand.region));
    if (auto gemm = dyn_cast<MatmulOp>(op))
      return packMatmul(b, gemm, x, demand.region);
    if (auto gemm = dyn_cast<RoutedMatmulOp>(op))
      return routeRows(b, gemm, x);
    if (auto gather = dyn_cast<GatherOp>(op))
      return gatherRows(b, gather, x);

    PackedRows &own = rowsOf(demand.region);
    if (reads.front().strides.length == demand.strides.length)
      return repeatOnRows(b, op, demand.strides, samples, x);
    if (isa<SliceOp>(op))
      return x.front();
    return joinAlongPositions(b, op, demand.strides, samples, own, x, reads);
  }

  /// Its queries or its keys may be whole.
  Value packAttention(nn::Builder &b, AttentionOp attention, const std::optional<Demand> &queries) {
    auto heads = [&](Value whole, int region) {
      Value own = fetch(b, whole, {samplesFirst(whole)}, region);
      return b.reshape(own, {1, shapeOf(own).front(), shapeOf(whole)[2], shapeOf(whole)[3]});
    };
    std::optional<Demand> keys = demands.ofOperand(attention);
    Value query = queries ? heads(attention.getQuery(), queries->region) : attention.getQuery();
    Value key = keys ? heads(attention.getKey(), keys->region) : attention.getKey();
    Value value = keys ? heads(attention.getValue(), keys->region) : attention.getValue();
    ScoresAttr scores = attention.getScores();
    Shape shape(shapeOf(query));
    shape.back() = shapeOf(value).back();
    auto copy = b.create<AttentionOp>(
        typeOf(query).clone(shape), attention.getStatistics().getType(), query, key, value,
        attention.getBias(), attention.getMask(), attention.getSegments(),
        attention.getDropoutKeys(),
        queries ? rowsOf(queries->region).spans(scores.getQueries()) : Value(),
        keys ? rowsOf(keys->region).spans(scores.getKeys()) : Value(), scores);
    return copy.getResult();
  }

  Value unpack(nn::Builder &b, Value tokens, Value whole, const Demand &demand) {
    PackedRows &own = rowsOf(demand.region);
    return own.unpack(b, tokens, own.rowsOfTokens(b, demand.strides.length), whole, demand.strides);
  }

  /// A whole op that reads only some tokens of an operand.
  void readTokens(nn::Builder &b, Operation *op, const Demand &demand) {
    PackedRows &own = rowsOf(demand.region);
    TokenStrides strides = demand.strides;
    Value whole = op->getOperand(0), tokens = fetch(b, whole, {strides}, demand.region);
    if (isa<StepOp>(op)) // The gradient of the steps that it skips is not written.
      return op->setOperand(0, unpack(b, tokens, whole, demand));
    Value all = own.rowsOfTokens(b, strides.length), result = op->getResult(0);
    if (auto gather = dyn_cast<GatherOp>(op)) {
      Value chosen = b.gather(b.reshape(all, sizeOf(all)), gather.getIndices(), 0);
      return result.replaceAllUsesWith(b.reshape(own.lookUp(b, tokens, chosen), shapeOf(result)));
    }
    int64_t axis = axisOfBatch(whole, strides.position, strides.length).value();
    Value chosen = b.slice(all, 1, cast<SliceOp>(op).getStarts()[axis], 1);
    TokenStrides left{strides.sample > strides.position ? strides.sample / strides.length
                                                        : strides.sample};
    result.replaceAllUsesWith(own.unpack(b, tokens, chosen, result, left));
  }

  void visit(Operation *op) {
    if (op->getNumResults() == 0)
      return;
    nn::Builder b(op);
    b.builder.setInsertionPointAfter(op);
    Value result = op->getResult(0);
    if (auto edge = dyn_cast<LoopEdge>(op))
      if (std::optional<int> region = demands.ofLoop(edge.getLoop())) {
        LoopAttr loop = edge.getLoop();
        edge.setLoopAttr(LoopAttr::get(op->getContext(), loop.getNumber(), loop.getLength(), 1,
                                       loop.getReverse(), stepsExtent(rowsOf(*region).number), 0));
      }
    std::optional<Demand> demand = demands.of(result), ofOperand = demands.ofOperand(op);
    auto attention = dyn_cast<AttentionOp>(op);
    if (ofOperand && !attention) {
      b.builder.setInsertionPoint(op);
      return readTokens(b, op, *ofOperand);
    }
    if (!demand) {
      if (ofOperand)
        result.replaceAllUsesWith(packAttention(b, attention, demand));
      return;
    }
    auto uses = llvm::to_vector(llvm::make_pointer_range(result.getUses()));
    PackedRows &own = rowsOf(demand->region);
    Value tokens = attention          ? packAttention(b, attention, demand)
                   : isa<StackOp>(op) ? own.pack(b, result, demand->strides, 0)
                                      : packOp(b, op, *demand);
    tokens = packed[result] =
        b.reshape(tokens, packedShape(result, demand->strides, samples, own.capacity));
    auto staysWhole = [&](OpOperand *reader) {
      Operation *user = reader->getOwner();
      return user->getNumResults() == 0 || !demands.of(user->getResult(0));
    };
    if (llvm::any_of(readersOf(result), staysWhole))
      replacements.emplace_back(std::move(uses), unpack(b, tokens, result, *demand));
  }

  ModelOp model;
  int64_t tensorRanks, contextRanks, samples;
  Demands demands;
  /// By region.
  std::map<int, PackedRows> rows;
  std::map<int, int64_t> chunkRows;
  SmallVector<Attribute> packings;
  DenseMap<Value, Value> packed;
  DenseMap<std::tuple<Value, int64_t, int64_t, int64_t, int>, Value> fetched;
  /// These wait, since packed ops find their operands through the whole ones.
  SmallVector<std::pair<SmallVector<OpOperand *>, Value>> replacements;
};

struct Pack : impl::PackPassBase<Pack> {
  using Base::Base;

  void runOnOperation() override {
    if (kGeneration.isOn(getOperation())) // It has its packings.
      return markAllAnalysesPreserved();
    showIgnoredRows(getOperation());
    Packer(getOperation(), tensor, context).run();
  }
};

} // namespace
} // namespace gpipe
