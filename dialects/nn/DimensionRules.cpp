// Each op's dimension rule, and how its attributes follow when axes move.

#include "nn/Builder.h"

#include "nn/Collectives.h"
#include <numeric>

using namespace mlir;

namespace gpipe::nn {
namespace {

using FactorKind = DimensionRule::Kind;

/// Starts from a rule that mixes everything. Each call then gives some axes a factor in common.
class RuleBuilder {
public:
  /// An axis of one of the op's tensors. A negative one counts from the end.
  struct Place {
    Place(OpOperand &operand, int64_t axis)
        : tensor(operand.get()), number(operand.getOperandNumber()), axis(axis) {}
    Place(Value result, int64_t axis)
        : tensor(result), number(cast<OpResult>(result).getResultNumber()), axis(axis),
          isResult(true) {}

    Value tensor;
    unsigned number;
    int64_t axis;
    bool isResult = false;
  };

  explicit RuleBuilder(Operation *op) : op(op) {
    for (Value operand : op->getOperands())
      rule.operands.emplace_back(rankOf(operand));
    for (Value result : op->getResults())
      rule.results.emplace_back(rankOf(result));
  }

  Place in(unsigned operand, int64_t axis) const { return {op->getOpOperand(operand), axis}; }
  Place out(int64_t axis, unsigned result = 0) const { return {op->getResult(result), axis}; }

  /// Appends a new factor to each of `places`.
  void factor(FactorKind kind, int64_t size, ArrayRef<Place> places) {
    for (const Place &place : places)
      (place.isResult ? rule.results : rule.operands)[place.number][axisOf(place)].push_back(
          static_cast<int>(rule.factors.size()));
    rule.factors.push_back({size, kind});
  }
  void independent(ArrayRef<Place> places) {
    factor(FactorKind::Independent, sizeAt(places.front()), places);
  }
  void contracted(ArrayRef<Place> places) {
    factor(FactorKind::Contracted, sizeAt(places.front()), places);
  }

  /// The same axis of all operands and results.
  SmallVector<Place> everywhere(int64_t axis) const {
    SmallVector<Place> places;
    for (OpOperand &operand : op->getOpOperands())
      places.emplace_back(operand, axis);
    for (Value result : op->getResults())
      places.emplace_back(result, axis);
    return places;
  }
  bool isEqualEverywhere(int64_t axis) const {
    return llvm::all_equal(llvm::map_range(everywhere(axis), sizeAt));
  }

  static int64_t sizeAt(const Place &place) { return shapeOf(place.tensor)[axisOf(place)]; }

  DimensionRule finish(bool keepsPositions = false) {
    auto fill = [&](MutableArrayRef<DimensionRule::Tensor> tensors, ValueRange values) {
      for (auto [tensor, value] : llvm::zip_equal(tensors, values))
        for (auto [axis, size] : llvm::zip_equal(tensor, shapeOf(value)))
          if (axis.empty()) {
            axis.push_back(static_cast<int>(rule.factors.size()));
            rule.factors.push_back({size, FactorKind::Indivisible});
          }
    };
    fill(rule.operands, op->getOperands());
    fill(rule.results, op->getResults());
    rule.keepsPositions = keepsPositions;
    return std::move(rule);
  }

private:
  static int64_t axisOf(const Place &place) {
    return place.axis < 0 ? place.axis + rankOf(place.tensor) : place.axis;
  }

  Operation *op;
  DimensionRule rule;
};

/// For tensors of one rank: an axis is independent if it has one size in all, and `keeps` it.
DimensionRule alongEqualAxes(Operation *op, function_ref<bool(int64_t)> keeps = nullptr) {
  RuleBuilder rule(op);
  for (int64_t axis = 0; axis < rankOf(rule.everywhere(0).front().tensor); ++axis)
    if (rule.isEqualEverywhere(axis) && (!keeps || keeps(axis)))
      rule.independent(rule.everywhere(axis));
  return rule.finish();
}

DimensionRule elementwiseRule(Operation *op) {
  DimensionRule rule = alongEqualAxes(op);
  rule.keepsPositions = true;
  return rule;
}

DimensionRule rowsRule(Operation *op) {
  return alongEqualAxes(op, [&](int64_t axis) { return axis + 1 < rankOf(op->getOperand(0)); });
}

DimensionRule gemmRule(Operation *op) {
  RuleBuilder r(op);
  for (int64_t axis = 0; axis + 2 < rankOf(op->getResult(0)); ++axis)
    r.independent({r.in(0, axis), r.in(1, axis), r.out(axis)});
  r.independent({r.in(0, -2), r.out(-2)});
  SmallVector<RuleBuilder::Place> columns{r.in(1, -1), r.out(-1)};
  if (op->getNumOperands() > 2)
    columns.push_back(r.in(2, 0));
  r.independent(columns);
  r.contracted({r.in(0, -1), r.in(1, -2)});
  return r.finish();
}

/// One of three tensors is the result, and the factor that it lacks is contracted.
DimensionRule convolutionRule(Operation *op, int64_t groups, int input, int filter, int output) {
  constexpr int kResult = 2;
  RuleBuilder r(op);
  auto at = [&](int tensor, int64_t axis) {
    return tensor == kResult ? r.out(axis) : r.in(tensor, axis);
  };
  auto shared = [&](int lacking, int64_t size, ArrayRef<RuleBuilder::Place> places) {
    r.factor(lacking == kResult ? FactorKind::Contracted : FactorKind::Independent, size, places);
  };
  shared(filter, r.sizeAt(at(input, 0)), {at(input, 0), at(output, 0)});
  if (groups > 1)
    r.factor(FactorKind::Independent, groups, {at(input, -1), at(filter, 0), at(output, -1)});
  shared(output, r.sizeAt(at(filter, -1)), {at(input, -1), at(filter, -1)});
  shared(input, r.sizeAt(at(filter, 0)) / groups, {at(filter, 0), at(output, -1)});
  return r.finish();
}

/// A window mixes positions. Samples and channels stay apart.
DimensionRule poolRule(Operation *op) {
  return alongEqualAxes(
      op, [&](int64_t axis) { return axis == 0 || axis + 1 == rankOf(op->getOperand(0)); });
}

/// Between a table and the entries that operand 1 names in it.
DimensionRule lookupRule(Operation *op, int64_t axis, bool gathers) {
  RuleBuilder r(op);
  auto table = [&](int64_t at) { return gathers ? r.in(0, at) : r.out(at); };
  auto entries = [&](int64_t at) { return gathers ? r.out(at) : r.in(0, at); };
  int64_t indexed = rankOf(op->getOperand(1));
  for (int64_t own = 0; own < rankOf(table(0).tensor); ++own)
    if (own != axis)
      r.independent({table(own), entries(own < axis ? own : own + indexed - 1)});
  for (int64_t own = 0; own < indexed; ++own)
    r.factor(gathers ? FactorKind::Independent : FactorKind::Contracted, r.sizeAt(r.in(1, own)),
             {r.in(1, own), entries(axis + own)});
  return r.finish();
}

/// Positions mix. Query heads go in groups, one for each key head.
template <typename Op>
DimensionRule attentionRule(Op op, SmallVector<RuleBuilder::Place> likeQuery,
                            ArrayRef<RuleBuilder::Place> likeKey, RuleBuilder::Place statistics) {
  // These count through the samples and the heads.
  if (op.getDropoutKeys() || op.getQuerySpans() || op.getKeySpans())
    return RuleBuilder(op).finish();
  Value query = op.getQuery(), key = op.getKey();
  for (MutableOperandRange optional : {op.getBiasMutable(), op.getMaskMutable()})
    for (OpOperand &operand : optional)
      likeQuery.emplace_back(operand, 0);
  auto on = [&](ArrayRef<RuleBuilder::Place> tensors, int64_t axis, int64_t inStatistics) {
    SmallVector<RuleBuilder::Place> places(tensors);
    for (RuleBuilder::Place &place : places)
      place.axis = axis;
    places.emplace_back(statistics).axis = inStatistics;
    return places;
  };
  SmallVector<RuleBuilder::Place> all(likeQuery);
  llvm::append_range(all, likeKey);
  RuleBuilder r(op);
  SmallVector<RuleBuilder::Place> samples = on(all, 0, 1);
  for (OpOperand &segments : op.getSegmentsMutable())
    samples.emplace_back(segments, 0);
  r.independent(samples);
  int64_t keyHeads = shapeOf(key)[2], group = shapeOf(query)[2] / keyHeads;
  r.factor(FactorKind::Independent, keyHeads, on(all, 2, 2));
  if (group > 1) // The gradients of keys and values sum over a group, and that of queries does not.
    r.factor(std::is_same_v<Op, AttentionOp> ? FactorKind::Independent : FactorKind::Indivisible,
             group, on(likeQuery, 2, 2));
  return r.finish();
}

/// `values` by old axis, rearranged by new axis.
Shape remapped(ArrayRef<int64_t> values, ArrayRef<int64_t> sources, int64_t forNewAxis) {
  return llvm::map_to_vector(
      sources, [&](int64_t source) { return source == kNewAxis ? forNewAxis : values[source]; });
}

int64_t newNumberOf(int64_t axis, ArrayRef<int64_t> sources) {
  return llvm::find(sources, axis) - sources.begin();
}

} // namespace

DimensionRule ConstantOp::getDimensionRule() { return alongEqualAxes(*this); }
DimensionRule WeightOp::getDimensionRule() { return alongEqualAxes(*this); }
DimensionRule InputOp::getDimensionRule() { return alongEqualAxes(*this); }
DimensionRule OutputOp::getDimensionRule() { return alongEqualAxes(*this); }
DimensionRule IotaOp::getDimensionRule() { return RuleBuilder(*this).finish(); }
/// Its formulas are other ops, with rules of their own.
DimensionRule CustomGradientOp::getDimensionRule() { return RuleBuilder(*this).finish(); }

DimensionRule UnaryOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule BinaryOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule CompareOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule SelectOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule CastOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule RandomOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule FlatIndexOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule DropoutOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule NoiseOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule DetachOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule IncomingGradientOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule AccumulateOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule DescendOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule AssignOp::getDimensionRule() { return elementwiseRule(*this); }

DimensionRule CarryOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule AdvanceOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule TotalOp::getDimensionRule() { return elementwiseRule(*this); }
DimensionRule PartialSumsOp::getDimensionRule() {
  return alongEqualAxes(*this, [](int64_t axis) { return axis == 1; });
}
DimensionRule StepOp::getDimensionRule() { return alongEqualAxes(*this); }
DimensionRule StackOp::getDimensionRule() { return alongEqualAxes(*this); }

DimensionRule SoftmaxOp::getDimensionRule() { return rowsRule(*this); }
DimensionRule NormalizeOp::getDimensionRule() { return rowsRule(*this); }
DimensionRule SortOp::getDimensionRule() { return rowsRule(*this); }
DimensionRule ScanOp::getDimensionRule() { return rowsRule(*this); }
DimensionRule CrossEntropyOp::getDimensionRule() { return rowsRule(*this); }

DimensionRule BatchNormOp::getDimensionRule() {
  RuleBuilder r(*this);
  SmallVector<RuleBuilder::Place> channels{r.in(0, 1), r.out(1)};
  for (unsigned statistic = 1; statistic < getNumResults(); ++statistic)
    channels.append({r.in(statistic, 0), r.out(0, statistic)});
  r.independent(channels);
  return r.finish();
}

/// Axes that end at the same element on both sides form a group. Within one, factors are peeled
/// from the outside for as long as one size divides the other.
DimensionRule ReshapeOp::getDimensionRule() {
  RuleBuilder r(*this);
  Shape from(shapeOf(getInput())), to(shapeOf(getResult()));
  int64_t i = 0, o = 0;
  auto giveUp = [&](Shape &left, int64_t &axis, RuleBuilder::Place place) {
    int64_t size = left[axis++];
    r.factor(FactorKind::Indivisible, size, place);
    return size;
  };
  while (sizeOf(getInput()) > 0 && i < std::ssize(from) && o < std::ssize(to)) {
    if (int64_t common = std::gcd(from[i], to[o]); common > 1) {
      r.factor(FactorKind::Independent, common, {r.in(0, i), r.out(o)});
      i += (from[i] /= common) == 1;
      o += (to[o] /= common) == 1;
    } else if (from[i] == 1 || to[o] == 1) {
      ++(from[i] == 1 ? i : o);
    } else {
      int64_t read = giveUp(from, i, r.in(0, i)), written = giveUp(to, o, r.out(o));
      while (read != written)
        if (read < written)
          read *= giveUp(from, i, r.in(0, i));
        else
          written *= giveUp(to, o, r.out(o));
    }
  }
  return r.finish(/*keepsPositions=*/true);
}

DimensionRule TransposeOp::getDimensionRule() {
  RuleBuilder r(*this);
  for (auto [axis, source] : llvm::enumerate(getPermutation()))
    r.independent({r.in(0, source), r.out(static_cast<int64_t>(axis))});
  return r.finish();
}

DimensionRule BroadcastOp::getDimensionRule() {
  RuleBuilder r(*this);
  for (int64_t axis = 0; axis < rankOf(getResult()); ++axis)
    r.independent(r.isEqualEverywhere(axis) ? r.everywhere(axis) : SmallVector{r.out(axis)});
  return r.finish();
}

DimensionRule ReduceOp::getDimensionRule() {
  RuleBuilder r(*this);
  for (int64_t axis = 0; axis < rankOf(getResult()); ++axis)
    if (r.isEqualEverywhere(axis))
      r.independent(r.everywhere(axis));
    else
      r.contracted(r.in(0, axis));
  return r.finish();
}

DimensionRule SliceOp::getDimensionRule() {
  return alongEqualAxes(*this, [&](int64_t axis) { return getSteps()[axis] == 1; });
}
DimensionRule PadOp::getDimensionRule() { return alongEqualAxes(*this); }
DimensionRule ConcatOp::getDimensionRule() { return alongEqualAxes(*this); }

DimensionRule GatherOp::getDimensionRule() {
  return lookupRule(*this, getAxisAttr().getInt(), /*gathers=*/true);
}
DimensionRule ScatterAddOp::getDimensionRule() {
  return lookupRule(*this, getAxisAttr().getInt(), /*gathers=*/false);
}

DimensionRule MatmulOp::getDimensionRule() { return gemmRule(*this); }
DimensionRule QuantizedMatmulOp::getDimensionRule() {
  RuleBuilder r(*this);
  SmallVector<RuleBuilder::Place> rows{r.in(0, 0), r.out(0)};
  for (OpOperand &experts : getExpertsMutable())
    rows.emplace_back(experts, 0);
  r.independent(rows);
  return r.finish();
}

DimensionRule RoutedMatmulOp::getDimensionRule() {
  RuleBuilder r(*this);
  r.independent({r.in(0, 0), r.in(2, 0), r.out(0)});
  r.independent({r.in(1, 2), r.out(1)});
  r.contracted({r.in(0, 1), r.in(1, 1)});
  return r.finish();
}

DimensionRule RoutedOuterOp::getDimensionRule() {
  RuleBuilder r(*this);
  r.contracted({r.in(0, 0), r.in(1, 0), r.in(2, 0)});
  r.independent({r.in(0, 1), r.out(1)});
  r.independent({r.in(1, 1), r.out(2)});
  return r.finish();
}

DimensionRule SuppressOp::getDimensionRule() {
  RuleBuilder r(*this);
  r.independent(r.everywhere(0));
  return r.finish();
}

DimensionRule LinearOp::getDimensionRule() {
  DimensionRule rule = gemmRule(*this);
  // The epilogue needs the whole sum.
  for (DimensionRule::Factor &factor : rule.factors)
    if (factor.kind == FactorKind::Contracted)
      factor.kind = FactorKind::Indivisible;
  return rule;
}

// Each element's rounding depends on all the others.
DimensionRule Fp8LinearOp::getDimensionRule() { return RuleBuilder(*this).finish(); }

DimensionRule ConvOp::getDimensionRule() {
  return convolutionRule(*this, getGroupsAttr().getInt(), /*input=*/0, /*filter=*/1, /*output=*/2);
}
DimensionRule ConvReluOp::getDimensionRule() {
  RuleBuilder r(*this);
  r.independent({r.in(0, 0), r.out(0)});
  return r.finish();
}
DimensionRule ConvInputGradOp::getDimensionRule() {
  return convolutionRule(*this, getGroupsAttr().getInt(), /*input=*/2, /*filter=*/1, /*output=*/0);
}
DimensionRule ConvFilterGradOp::getDimensionRule() {
  return convolutionRule(*this, getGroupsAttr().getInt(), /*input=*/0, /*filter=*/2, /*output=*/1);
}
DimensionRule CollectiveOp::getDimensionRule() {
  if (!takesAllParts(getCall().getKind()) && !givesAllParts(getCall().getKind()))
    return elementwiseRule(*this);
  return alongEqualAxes(*this, [](int64_t axis) { return axis != 1; });
}

DimensionRule PoolOp::getDimensionRule() { return poolRule(*this); }
DimensionRule PoolGradOp::getDimensionRule() { return poolRule(*this); }

DimensionRule AttentionOp::getDimensionRule() {
  RuleBuilder r(*this);
  return attentionRule(*this, {r.in(0, 0), r.out(0)}, {r.in(1, 0), r.in(2, 0)}, r.out(0, 1));
}

/// A row reads the keys of other rows, so only the heads are independent.
DimensionRule CachedAttentionOp::getDimensionRule() {
  constexpr int64_t kHeads = 2;
  RuleBuilder r(*this);
  SmallVector<RuleBuilder::Place> likeQuery{r.in(0, kHeads), r.out(kHeads)};
  for (MutableOperandRange optional : {getBiasMutable(), getMaskMutable()})
    for (OpOperand &operand : optional)
      likeQuery.emplace_back(operand, kHeads);
  SmallVector<RuleBuilder::Place> all(likeQuery);
  all.append({r.in(1, kHeads), r.in(2, kHeads)});
  int64_t keyHeads = shapeOf(getKey())[kHeads], group = shapeOf(getQuery())[kHeads] / keyHeads;
  r.factor(FactorKind::Independent, keyHeads, all);
  if (group > 1)
    r.factor(FactorKind::Independent, group, likeQuery);
  return r.finish();
}

DimensionRule SampleOp::getDimensionRule() {
  RuleBuilder r(*this);
  r.independent(r.everywhere(0));
  return r.finish();
}

DimensionRule AttentionGradOp::getDimensionRule() {
  RuleBuilder r(*this);
  SmallVector<RuleBuilder::Place> likeQuery{
      r.in(0, 0), {getOutputMutable(), 0}, {getGradientMutable(), 0}, r.out(0)};
  if (getBiasGradient())
    likeQuery.push_back(r.out(0, 3));
  return attentionRule(*this, likeQuery, {r.in(1, 0), r.in(2, 0), r.out(0, 1), r.out(0, 2)},
                       {getStatisticsMutable(), 0});
}

void TransposeOp::remapAxes(ArrayRef<int64_t> sources) {
  Shape permutation = axisRange(0, std::ssize(sources));
  for (auto [moved, source] : llvm::zip_equal(permutation, sources))
    if (source != kNewAxis)
      moved = newNumberOf(getPermutation()[source], sources);
  setPermutation(permutation);
}

void SliceOp::remapAxes(ArrayRef<int64_t> sources) {
  setStarts(remapped(getStarts(), sources, 0));
  setSteps(remapped(getSteps(), sources, 1));
}

void PadOp::remapAxes(ArrayRef<int64_t> sources) { setBefore(remapped(getBefore(), sources, 0)); }

void ConcatOp::remapAxes(ArrayRef<int64_t> sources) {
  setAxis(newNumberOf(getAxisAttr().getInt(), sources));
}

std::optional<int64_t> DimensionRule::axisInResult(unsigned operand, int64_t axis) const {
  const Axis &own = operands[operand][axis];
  const Axis *found = llvm::find(results.front(), own);
  if (found == results.front().end() || own.size() != 1 ||
      factors[own.front()].kind != Kind::Independent)
    return std::nullopt;
  return found - results.front().begin();
}

raw_ostream &operator<<(raw_ostream &os, const DimensionRule &rule) {
  // Factors get their letters as they appear.
  SmallVector<int> order;
  auto print = [&](int factor) {
    if (!llvm::is_contained(order, factor))
      order.push_back(factor);
    size_t number = llvm::find(order, factor) - order.begin();
    os << static_cast<char>('a' + number % 26) << std::string(number / 26, '\'');
  };
  auto printAll = [&](ArrayRef<DimensionRule::Tensor> tensors) {
    for (const DimensionRule::Tensor &tensor : tensors) {
      os << '[';
      llvm::interleave(tensor, os, [&](auto &axis) { llvm::for_each(axis, print); }, " ");
      os << "] ";
    }
  };
  printAll(rule.operands);
  os << "-> ";
  printAll(rule.results);
  constexpr std::array kKinds{"", ":contracted", ":indivisible"};
  llvm::interleave(
      order, os,
      [&](int factor) {
        print(factor);
        os << '=' << rule.factors[factor].size
           << kKinds[static_cast<int>(rule.factors[factor].kind)];
      },
      " ");
  return os;
}

} // namespace gpipe::nn
