#include "Import/Bounded/Intervals.h"

#include "nn/Numbers.h"

#include <numeric>

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

Interval hullOf(std::initializer_list<double> values) {
  if (llvm::any_of(values, [](double x) { return std::isnan(x); }))
    return {};
  return {std::min(values), std::max(values)};
}

Interval truncated(Interval x) { return {std::trunc(x.least), std::trunc(x.most)}; }

Interval combine(BinaryKind kind, Interval x, Interval y, bool isReal) {
  auto corners = [&](auto apply) {
    return hullOf({apply(x.least, y.least), apply(x.least, y.most), apply(x.most, y.least),
                   apply(x.most, y.most)});
  };
  auto is = [](Interval own, double value) { return own.isPoint() && own.least == value; };
  switch (kind) {
  case BinaryKind::Add:
    return is(x, 0) ? y : (is(y, 0) ? x : corners(std::plus{}));
  case BinaryKind::Sub:
    return corners(std::minus{});
  case BinaryKind::Mul:
    return is(x, 1) ? y : (is(y, 1) ? x : corners(std::multiplies{}));
  case BinaryKind::Div:
    if (y.least <= 0 && y.most >= 0)
      return {};
    return isReal ? corners(std::divides{}) : truncated(corners(std::divides{}));
  case BinaryKind::Min:
    return x.most <= y.least ? x : Interval{std::min(x.least, y.least), std::min(x.most, y.most)};
  case BinaryKind::Max:
    return x.least >= y.most ? x : Interval{std::max(x.least, y.least), std::max(x.most, y.most)};
  default:
    return {};
  }
}

Interval decide(Predicate predicate, Interval x, Interval y) {
  auto verdict = [](bool always, bool never) {
    return Interval{always ? 1.0 : 0.0, never ? 0.0 : 1.0};
  };
  bool isBelow = x.most<y.least, isAbove = x.least> y.most;
  bool isEqual = x.isPoint() && y.isPoint() && x.least == y.least;
  switch (predicate) {
  case Predicate::Eq:
    return verdict(isEqual, isBelow || isAbove);
  case Predicate::Ne:
    return verdict(isBelow || isAbove, isEqual);
  case Predicate::Lt:
    return verdict(isBelow, x.least >= y.most);
  case Predicate::Le:
    return verdict(x.most <= y.least, isAbove);
  case Predicate::Gt:
    return verdict(isAbove, x.most <= y.least);
  case Predicate::Ge:
    return verdict(x.least >= y.most, isBelow);
  }
  llvm_unreachable("not a predicate");
}

Interval ofElement(Operation *op, ArrayRef<Interval> x) {
  Value result = op->getResult(0);
  // A float that is not known may be NaN.
  for (auto [operand, own] : llvm::zip(op->getOperands(), x))
    if (isFloat(operand) && !std::isfinite(own.most - own.least))
      return {};
  if (auto binary = dyn_cast<BinaryOp>(op))
    return combine(binary.getKind(), x[0], x[1], isFloat(result));
  if (auto compare = dyn_cast<CompareOp>(op))
    return decide(compare.getPredicate(), x[0], x[1]);
  if (isa<SelectOp>(op))
    return x[0].isPoint() ? x[x[0].least != 0 ? 1 : 2]
                          : hullOf({x[1].least, x[1].most, x[2].least, x[2].most});
  if (isa<CastOp>(op) && elementOf(result).isInteger(1))
    return decide(Predicate::Ne, x[0], {0, 0});
  if (isa<CastOp>(op))
    return x[0].size ? x[0] : (isFloat(result) ? x[0] : truncated(x[0]));
  auto unary = dyn_cast<UnaryOp>(op);
  if (unary && unary.getKind() == UnaryKind::Floor)
    return {std::floor(x[0].least), std::floor(x[0].most)};
  if (unary && unary.getKind() == UnaryKind::Ceil)
    return {std::ceil(x[0].least), std::ceil(x[0].most)};
  return {};
}

} // namespace

bool Intervals::isList(Value tensor) {
  constexpr int64_t kLongest = 64;
  return sizeOf(tensor) <= kLongest &&
         llvm::count_if(shapeOf(tensor), [](int64_t size) { return size != 1; }) <= 1;
}

Intervals::List Intervals::of(Value list, int depth) {
  constexpr int kDeepest = 100;
  if (auto found = known.find(list); found != known.end())
    return found->second;
  Operation *op = list.getDefiningOp();
  List result;
  if (depth < kDeepest && op->getNumResults() == 1 && llvm::all_of(op->getOperands(), isList))
    result = compute(op, depth);
  if (std::ssize(result) != sizeOf(list))
    result.assign(sizeOf(list), {});
  return known[list] = result;
}

Intervals::List Intervals::compute(Operation *op, int depth) {
  int64_t count = sizeOf(op->getResult(0));
  List result;
  if (auto constant = dyn_cast<ConstantOp>(op)) {
    for (Number x : toNumbers(cast<DenseElementsAttr>(constant.getValue())))
      result.push_back(hullOf({isFloat(constant) ? x.real : static_cast<double>(x.integer)}));
    return result.size() == 1 ? List(count, result.front()) : result;
  }
  auto x = llvm::map_to_vector(op->getOperands(), [&](Value own) { return of(own, depth + 1); });
  if (isElementwise(op))
    for (int64_t i = 0; i < count; ++i)
      result.push_back(
          ofElement(op, llvm::map_to_vector(x, [&](const List &own) { return own[i]; })));
  else if (isa<ReshapeOp, TransposeOp, ConcatOp>(op))
    for (const List &own : x)
      result.append(own);
  else if (isa<BroadcastOp>(op) && x[0].size() == 1)
    result.assign(count, x[0].front());
  else if (auto slice = dyn_cast<SliceOp>(op); slice && rankOf(slice) == 1)
    for (int64_t i = 0; i < count; ++i)
      result.push_back(x[0][slice.getStarts()[0] + i * slice.getSteps()[0]]);
  else if (auto reduce = dyn_cast<ReduceOp>(op);
           reduce && count == 1 && !x[0].empty() && !isFloat(reduce))
    result = {std::accumulate(x[0].begin() + 1, x[0].end(), x[0][0], [&](Interval a, Interval b) {
      return combine(combinerOf(reduce.getKind()), a, b, false);
    })};
  else if (isa<GatherOp>(op))
    for (Interval index : x[1])
      if (auto size = static_cast<double>(x[0].size());
          index.isPoint() && index.least >= -size && index.least < size)
        result.push_back(x[0][static_cast<size_t>(index.least + (index.least < 0 ? size : 0))]);
  return result;
}

} // namespace gpipe
