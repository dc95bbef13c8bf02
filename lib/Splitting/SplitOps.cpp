// Rewrites each model as what one rank of an axis computes.

#include "PassErrors.h"
#include "Passes.h"
#include "Splitting/Attention.h"
#include "Splitting/Halos.h"
#include "Splitting/SplitRows.h"
#include "Splitting/SplitSearch.h"
#include "Splitting/Splittable.h"
#include "nn/Collectives.h"
#include "nn/Numbers.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
#define GEN_PASS_DEF_SPLITOPSPASS
#include "gpipe/Passes.h.inc"

namespace {

class ModelSplitter {
public:
  ModelSplitter(ModelOp model, RankAxis axis, StoredWeights &stored)
      : model(model), axis(axis), trains(model.getSymName() == StringRef(names::kTrain)),
        provenance(model), search(model, provenance, axis, stored),
        b(model.getBody(), model.getLoc()), ranks(b, axis) {}

  void run() {
    auto originals = llvm::to_vector(llvm::make_pointer_range(*model.getBody()));
    for (Operation *op : originals) {
      if (provenance.isOnDemand(op))
        continue;
      build(op, search.strategyOf(op));
      if (op->getNumResults() > 0)
        reshardForReaders(op->getResult(0));
    }
    for (Operation *op : llvm::reverse(originals))
      op->erase();
    eraseDeadOps(*model.getBody());
  }

private:
  /// At once, so that a collective can be under way while other ops compute.
  void reshardForReaders(Value value) {
    SmallVector<Distribution> wanted;
    for (OpOperand &use : value.getUses())
      if (!provenance.isOnDemand(use.getOwner()))
        wanted.push_back(search.strategyOf(use.getOwner()).operands[use.getOperandNumber()]);
    // A sum is scattered before it is gathered, and parts come cheapest from the whole.
    bool isPartial = versions[value].front().first.isPartial;
    std::ranges::sort(wanted, {},
                      [&](Distribution x) { return std::pair(x.isSplit() != isPartial, x); });
    for (Distribution held : wanted)
      get(value, held);
  }

  Value get(Value value, Distribution wanted) {
    if (provenance.isOnDemand(value))
      supply(value, wanted);
    auto [source, local] = std::ranges::min(versions.at(value), {}, [&](const auto &version) {
      return costOfResharding(sizeOf(value), version.first, wanted, axis);
    });
    if (source == wanted)
      return local;
    llvm::SaveAndRestore location(
        b.location, isSource(value.getDefiningOp()) ? b.builder.getUnknownLoc() : value.getLoc());
    Value result = ranks.reshard(local, value, {source, provenance.dividesRows(value, source)},
                                 {wanted, provenance.dividesRows(value, wanted)});
    versions[value].emplace_back(wanted, result);
    return result;
  }

  void supply(Value value, Distribution wanted) {
    Operation *op = value.getDefiningOp();
    const SplitSearch::Supply &found = search.supplyOf(value, wanted);
    if (llvm::is_contained(llvm::make_first_range(versions[value]), found.source))
      return;
    if (!isSource(op))
      return build(op, found.strategy.value_or(Strategy(op)));
    llvm::SaveAndRestore location(b.location, op->getLoc());
    Value part = partOfSource(op, found.source);
    versions[value].emplace_back(found.source, part);
  }

  Value partOfSource(Operation *op, Distribution held) {
    if (!held.isSplit())
      return b.builder.clone(*op)->getResult(0);
    Value whole = op->getResult(0);
    RankedTensorType type = typeOf(whole).clone(axis.localShape(whole, held));
    if (auto constant = dyn_cast<ConstantOp>(op))
      return b.constant(cast<DenseElementsAttr>(constant.getValue()).resizeSplat(type));
    int64_t count = axis.countOf(held);
    if (isa<IotaOp>(op)) {
      Shape shape{sizeOf(whole) / held.period(), count * held.unit};
      Value first = b.mul(ranks.position(elementOf(whole)), static_cast<double>(shape[1]));
      Value starts = b.add(b.mul(b.positions({shape[0], 1}, 0, elementOf(whole)),
                                 static_cast<double>(held.period())),
                           first);
      return b.reshape(b.add(starts, b.positions(shape, 1, elementOf(whole))), type.getShape());
    }
    return createShare(
        b.builder, cast<WeightOp>(op), type.getShape(),
        ShareAttr::get(op->getContext(), held.unit, held.size, count, 0, axis.group, axis.ranks));
  }

  /// Padding must add nothing to a sum over the split axis, in the op or in a gradient of it.
  bool sumsOverPadding(Operation *op, const Strategy &strategy, ValueRange operands) const {
    if (strategy.result.isPartial || strategy.method == Strategy::Method::Halo)
      return true;
    for (auto [operand, held, local] : llvm::zip(op->getOperands(), strategy.operands, operands))
      if (trains && isFloat(operand) && provenance.followsWeights(operand) &&
          (held.isWhole() || (isLibraryCall(op) && isWeight(local))))
        return true;
    return false;
  }

  static bool isWeight(Value local) { return viewedTensor(local).getDefiningOp<WeightOp>(); }

  void build(Operation *op, const Strategy &strategy) {
    using enum Strategy::Method;
    SmallVector<Value> operands;
    for (auto [operand, held] : llvm::zip(op->getOperands(), strategy.operands))
      operands.push_back(get(operand, held));
    llvm::SaveAndRestore location(b.location, op->getLoc());
    bool masks = strategy.method != Rows && strategy.method != Entries &&
                 sumsOverPadding(op, strategy, operands);
    // A weight's padding is zero, and stays so if it gets no gradient. Indices must be in range.
    for (auto [operand, held] : llvm::zip(operands, strategy.operands))
      if (isWeight(operand) ? trains && !isView(op) && !isLibraryCall(op)
                            : masks || (isa<GatherOp, ScatterAddOp>(op) && !isFloat(operand)))
        operand = ranks.fillPadding(operand, held);
    SmallVector<Value> results = buildOn(op, strategy, operands);
    if (masks && trains)
      results.front() = ranks.fillPadding(results.front(), strategy.result);
    for (auto [result, local] : llvm::zip(op->getResults(), results))
      versions[result].emplace_back(strategy.result, local);
  }

  SmallVector<Value> buildOn(Operation *op, const Strategy &strategy,
                             const SmallVector<Value> &operands) {
    if (strategy.method == Strategy::Method::Halo)
      return {buildWindow(ranks, op, strategy, operands)};
    if (auto attention = dyn_cast<AttentionOp>(op); attention && strategy.result.isSplit())
      return {buildAttention(ranks, attention, strategy, operands)};
    if (strategy.method != Strategy::Method::Local)
      return {buildAcrossRanks(ranks, op, strategy, operands, trains)};
    Operation *copy =
        cloneOnParts(b.builder, op, strategy, operands, axis.countOf(strategy.result));
    if (IntegerAttr chunk = kChunkRows.of(copy)) {
      int64_t rows = shapeOf(copy->getResult(0)).front();
      if (rows <= chunk.getInt() || rows % chunk.getInt() != 0)
        kChunkRows.removeFrom(copy);
    }
    // A sum over one position is none, and fusion counts on that being folded.
    if (isView(copy) || isa<ReduceOp>(copy))
      return {b.fold(copy)};
    return copy->getResults();
  }

  ModelOp model;
  RankAxis axis;
  bool trains;
  Provenance provenance;
  SplitSearch search;
  nn::Builder b;
  Resharder ranks;
  /// What a rank has of each of the original values, in each distribution so far.
  DenseMap<Value, SmallVector<std::pair<Distribution, Value>, 2>> versions;
};

/// Each reader then makes just its own part, and none ties the others' choices to its own.
void unshareBroadcasts(ModelOp model) {
  for (BroadcastOp op : llvm::to_vector(model.getOps<BroadcastOp>()))
    for (OpOperand &use : llvm::make_early_inc_range(op->getUses()))
      if (!op->hasOneUse())
        use.set(OpBuilder(op).clone(*op)->getResult(0));
}

struct SplitOps : impl::SplitOpsPassBase<SplitOps> {
  using Base::Base;

  void splitAll() {
    std::optional<Group> group = symbolizeGroup(axis);
    if (group != Group::Tensor && group != Group::Context)
      throw Error("ops are split on the axis 'tensor' or 'context', not ", quote(axis.getValue()));
    if (ranks < 2)
      return;
    if (CustomGradientOp op = findNonlinearGradient(getOperation()))
      throw Error(
          "--", axis.getValue(), "-parallel cannot split the model, since the custom gradient at ",
          join(nodeNames(op.getLoc()), quote), " is not linear in the gradient that it is given");
    StoredWeights stored;
    getOperation().walk([&](AssignOp assign) {
      for (Value buffer : assign.getWeights())
        stored[keyOf(buffer.getDefiningOp<WeightOp>())] = Distribution::whole();
    });
    // Training decides how the weights are stored.
    auto models = llvm::to_vector(getOperation().getOps<ModelOp>());
    std::ranges::stable_partition(
        models, [](ModelOp x) { return x.getSymName() == StringRef(names::kTrain); });
    for (ModelOp model : models) {
      unshareBroadcasts(model);
      ModelSplitter(model, {*group, ranks}, stored).run();
    }
  }

  void runOnOperation() override {
    if (failed(diagnoseErrors(getOperation(), [&] { splitAll(); })))
      signalPassFailure();
  }
};

} // namespace

CustomGradientOp findNonlinearGradient(ModuleOp module) {
  for (auto model : module.getOps<ModelOp>())
    for (auto op : model.getOps<CustomGradientOp>())
      if (!op.isLinear())
        return op;
  return {};
}

} // namespace gpipe
