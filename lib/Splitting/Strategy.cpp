#include "Splitting/Strategy.h"
#include "Splitting/Attention.h"
#include "Splitting/Halos.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
namespace {

Value tensorAt(Operation *op, int slot) {
  return slot == kResultSlot ? op->getResult(0) : op->getOperand(slot);
}

/// The elements of `tensor` for each position of a factor, or 0 if it lacks that.
int64_t unitOfFactor(const DimensionRule &rule, const DimensionRule::Tensor &tensor, int factor) {
  int64_t unit = 1;
  for (const DimensionRule::Axis &axis : llvm::reverse(tensor))
    for (int own : llvm::reverse(axis)) {
      if (own == factor)
        return unit;
      unit *= rule.factors[own].size;
    }
  return 0;
}

Strategy everywhere(Operation *op, Distribution held) {
  Strategy strategy(op);
  llvm::fill(strategy.operands, strategy.result = held);
  return strategy;
}

/// Where the first operand starts in the result along `axis`, or the result in it.
int64_t offsetAlong(Operation *op, int64_t axis) {
  if (auto slice = dyn_cast<SliceOp>(op))
    return slice.getStarts()[axis];
  auto pad = dyn_cast<PadOp>(op);
  return pad ? pad.getBefore()[axis] : 0;
}

/// So the queries, keys and values of one GEMM are each split by head.
std::optional<Strategy> movingPeriods(Operation *op, int64_t axis, int64_t period,
                                      Distribution split) {
  auto slice = dyn_cast<SliceOp>(op);
  auto hasWholePeriods = [&](Value x) { return shapeOf(x)[axis] % period == 0; };
  if (!isa<SliceOp, PadOp, ConcatOp>(op) || (slice && slice.getSteps()[axis] != 1) ||
      offsetAlong(op, axis) % period != 0 || !llvm::all_of(op->getOperands(), hasWholePeriods) ||
      !hasWholePeriods(op->getResult(0)))
    return std::nullopt;
  auto in = [&](Value x) {
    return Distribution{period / split.size * innerSize(x, axis), split.size};
  };
  Strategy strategy(op);
  llvm::transform(op->getOperands(), strategy.operands.begin(), in);
  strategy.result = in(op->getResult(0));
  return strategy;
}

bool takesExtreme(Operation *op) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce && reduce.getKind() != Reduction::Sum;
}

} // namespace

Distribution Strategy::anySplit() const {
  const auto *split = llvm::find_if(operands, [](Distribution x) { return x.isSplit(); });
  return split != operands.end() ? *split : result.isSplit() ? result : Distribution::whole();
}

std::optional<Strategy> followRule(Operation *op, int slot, Distribution split) {
  // An empty tensor has no strides to tell its split by.
  if (llvm::any_of(op->getOperands(), [](Value x) { return sizeOf(x) == 0; }))
    return std::nullopt;
  if (isElementwise(op) || isa<ReshapeOp, DetachOp, IncomingGradientOp>(op))
    return everywhere(op, split);
  Value tensor = tensorAt(op, slot);
  std::optional<int64_t> axis = axisOf(tensor, split);
  if (!axis)
    return std::nullopt;
  DimensionRule rule = dimensionRuleOf(op);
  const DimensionRule::Tensor &own =
      slot == kResultSlot ? rule.results.front() : rule.operands[slot];
  for (int factor : own[*axis]) {
    auto [size, kind] = rule.factors[factor];
    int64_t unit = unitOfFactor(rule, own, factor);
    if (split.unit % unit != 0 || unit * size % split.period() != 0 ||
        kind == DimensionRule::Kind::Indivisible)
      continue;
    auto in = [&](const DimensionRule::Tensor &other) {
      int64_t otherUnit = unitOfFactor(rule, other, factor);
      return otherUnit == 0 ? Distribution::whole() : split.scaled(otherUnit, unit);
    };
    Strategy strategy(op);
    llvm::transform(rule.operands, strategy.operands.begin(), in);
    strategy.result = kind == DimensionRule::Kind::Contracted ? Distribution::partial()
                                                              : in(rule.results.front());
    return strategy;
  }
  return movingPeriods(op, *axis, split.period() / innerSize(tensor, *axis), split);
}

Operation *cloneOnParts(OpBuilder &builder, Operation *op, const Strategy &strategy,
                        ValueRange operands, int64_t count) {
  Operation *copy = builder.clone(*op);
  copy->setOperands(operands);
  Distribution split = strategy.result;
  if (!split.isSplit())
    return copy;
  int64_t axis = axisOf(op->getResult(0), split).value();
  auto shrunk = [&](ArrayRef<int64_t> sizes) {
    Shape own(sizes);
    own[axis] = own[axis] / split.size * count;
    return own;
  };
  for (OpResult result : copy->getResults())
    result.setType(typeOf(result).clone(shrunk(shapeOf(result))));
  if (auto slice = dyn_cast<SliceOp>(copy))
    slice.setStarts(shrunk(slice.getStarts()));
  if (auto pad = dyn_cast<PadOp>(copy))
    pad.setBefore(shrunk(pad.getBefore()));
  // Only a split of the groups reaches the channels of both images, and the filter.
  if (isa<ConvOp, ConvInputGradOp, ConvFilterGradOp>(op) &&
      llvm::all_of(strategy.operands, [](Distribution x) { return x.isSplit(); }))
    TypeSwitch<Operation *>(copy).Case<ConvOp, ConvInputGradOp, ConvFilterGradOp>(
        [&](auto convolution) {
          convolution.setGroups(convolution.getGroups() / split.size * count);
        });
  return copy;
}

Strategy StrategyFinder::unsplit(Operation *op) {
  Strategy strategy(op);
  if (isa<AccumulateOp>(op)) // All ranks add theirs up once a step.
    strategy.operands.front() = Distribution::partial();
  return strategy;
}

SmallVector<Strategy, 1> StrategyFinder::with(Operation *op, int slot, Distribution held) const {
  if (op->getNumResults() == 0 || isSource(op) || isa<AccumulateOp>(op) ||
      provenance.isInLoop(op) || phaseOf(op) != Phase::Forward)
    return {};
  SmallVector<Strategy, 1> found;
  if (held.isSplit())
    found = ofSplit(op, slot, held);
  else if (std::optional<Strategy> linear = ofPartialSums(op, slot))
    found.push_back(*linear);
  llvm::erase_if(found, [&](const Strategy &strategy) {
    return !provenance.allows(op->getResult(0), strategy.result, axis) ||
           !llvm::all_of(llvm::zip(op->getOperands(), strategy.operands), [&](auto pair) {
             return provenance.allows(std::get<0>(pair), std::get<1>(pair), axis);
           });
  });
  return found;
}

/// A linear op passes terms on, so that several are added up in one collective.
std::optional<Strategy> StrategyFinder::ofPartialSums(Operation *op, int slot) const {
  using enum BinaryKind;
  Strategy strategy = everywhere(op, Distribution::partial());
  auto binary = dyn_cast<BinaryOp>(op);
  if (slot == kResultSlot)
    return std::nullopt;
  if (isa<ReshapeOp, TransposeOp, SliceOp>(op) || (isa<ReduceOp>(op) && !takesExtreme(op)) ||
      (binary && llvm::is_contained({Add, Sub}, binary.getKind())))
    return strategy;
  bool scales = binary && (binary.getKind() == Mul || (binary.getKind() == Div && slot == 0)) &&
                provenance.isOnDemand(op->getOperand(1 - slot));
  if (!scales && !isa<SelectOp>(op))
    return std::nullopt;
  strategy.operands[scales ? 1 - slot : 0] = Distribution::whole();
  return strategy;
}

SmallVector<Strategy, 1> StrategyFinder::ofSplit(Operation *op, int slot,
                                                 Distribution split) const {
  if (auto attention = dyn_cast<AttentionOp>(op))
    return splitAttention(attention, slot, split, axis);
  if (auto custom = dyn_cast<CustomGradientOp>(op)) {
    auto hasItsShape = [&](Value x) { return shapeOf(x) == shapeOf(op->getResult(0)); };
    bool isPointwise =
        custom.getNumResults() == 1 && llvm::all_of(custom.getOperands(), hasItsShape) &&
        llvm::all_of(custom.getFormulas(), [](Operation *x) { return isElementwise(x); });
    return isPointwise ? SmallVector<Strategy, 1>{everywhere(op, split)}
                       : SmallVector<Strategy, 1>();
  }
  std::optional<Strategy> strategy = followRule(op, slot, split);
  if (!strategy || (strategy->result.isPartial && takesExtreme(op)))
    strategy = acrossRanks(op, slot, split);
  return strategy ? SmallVector<Strategy, 1>{*strategy} : SmallVector<Strategy, 1>();
}

/// For an axis whose positions the op mixes.
std::optional<Strategy> StrategyFinder::acrossRanks(Operation *op, int slot,
                                                    Distribution split) const {
  Value tensor = tensorAt(op, slot);
  std::optional<int64_t> along = axisOf(tensor, split);
  if (!along)
    return std::nullopt;
  Strategy strategy(op);
  strategy.operands.front() = split;
  strategy.method = Strategy::Method::Rows;
  if (isa<NormalizeOp>(op)) {
    strategy.result = split;
    return strategy;
  }
  // Ranks would share the gradient of tied extremes unequally, and could lose a NaN.
  if (takesExtreme(op))
    return slot == 0 && (tensor.getDefiningOp<DetachOp>() ||
                         ModelOp(model).getSymName() == StringRef(names::kEval))
               ? std::optional(strategy)
               : std::nullopt;
  if (split != axis.along(tensor, *along) || provenance.dividesRows(tensor, split))
    return std::nullopt;
  if (axis.group == Group::Context)
    return splitWindow(op, slot, *along, axis);
  strategy.result = Distribution::partial();
  if (isa<GatherOp>(op))
    strategy.method = Strategy::Method::Entries;
  return slot == 0 && isa<GatherOp, CrossEntropyOp>(op) && !kTableExtent.isOn(op)
             ? std::optional(strategy)
             : std::nullopt;
}

} // namespace gpipe
