#include "Import/Ops/Choices.h"

#include "Import/Ops/Compositions.h"
#include "nn/Numbers.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

struct Extremes {
  double least = -INFINITY, most = INFINITY;
};

Extremes extremesOf(Value value, int depth = 0) {
  constexpr int kDeepest = 8;
  Operation *op = viewedTensor(value).getDefiningOp();
  if (std::optional<double> uniform = uniformValue(op->getResult(0)))
    return {*uniform, *uniform};
  if (auto sort = dyn_cast<SortOp>(op))
    return {0, static_cast<double>(shapeOf(sort.getInput()).back() - 1)};
  auto binary = dyn_cast<BinaryOp>(op);
  if (depth > kDeepest || (!binary && !isa<SelectOp>(op)))
    return {};
  Extremes x = extremesOf(op->getOperands().drop_back().back(), depth + 1),
           y = extremesOf(op->getOperands().back(), depth + 1);
  if (!binary)
    return {std::min(x.least, y.least), std::max(x.most, y.most)};
  if (binary.getKind() == BinaryKind::Min)
    return {std::min(x.least, y.least), std::min(x.most, y.most)};
  if (binary.getKind() == BinaryKind::Max)
    return {std::max(x.least, y.least), std::max(x.most, y.most)};
  return {};
}

bool areChoices(Value table, Value indices, int64_t axis) {
  constexpr int64_t kMostPairs = 8192;
  Shape shape(shapeOf(indices));
  int64_t count = std::exchange(shape[axis], shapeOf(table)[axis]);
  return ArrayRef(shape) == shapeOf(table) && count > 0 && sizeOf(table) > 0 &&
         !elementOf(table).isInteger(1) && count * shape[axis] <= kMostPairs &&
         viewedTensor(indices).getDefiningOp<SortOp>() && isKnownBelow(indices, shape[axis]);
}

/// Along `axis` the choices, and along the next the positions.
Value matchesOf(nn::Builder &b, Value indices, int64_t axis, int64_t length) {
  Value column = insertAxis(b, indices, axis + 1);
  Shape shape(shapeOf(column));
  shape[axis + 1] = length;
  Shape own(shape.size(), 1);
  own[axis + 1] = length;
  return b.compare(Predicate::Eq, b.broadcast(column, shape),
                   b.broadcast(b.positions(own, axis + 1, elementOf(indices)), shape));
}

Value sumWhere(nn::Builder &b, Value condition, Value terms, int64_t axis) {
  terms = b.keepIf(condition, b.broadcast(terms, shapeOf(condition)));
  return dropAxis(b, b.reduce(Reduction::Sum, terms, axis), axis);
}

} // namespace

bool isKnownBelow(Value indices, int64_t size) {
  Extremes own = extremesOf(indices);
  return own.least >= 0 && own.most < static_cast<double>(size);
}

Value takeAlong(nn::Builder &b, Value table, Value indices, int64_t axis) {
  if (!areChoices(table, indices, axis))
    return gatherPoints(b, table, coordinatesAlong(b, indices, axis));
  return sumWhere(b, matchesOf(b, indices, axis, shapeOf(table)[axis]), insertAxis(b, table, axis),
                  axis + 1);
}

Value putAtChoices(nn::Builder &b, Value table, Value indices, Value updates, int64_t axis,
                   bool adds) {
  if (!areChoices(table, indices, axis))
    return {};
  Value matches = matchesOf(b, indices, axis, shapeOf(table)[axis]);
  updates = insertAxis(b, updates, axis + 1);
  if (adds)
    return b.add(table, sumWhere(b, matches, updates, axis));
  Shape own(rankOf(matches), 1);
  own[axis] = shapeOf(matches)[axis];
  Value turns =
      b.broadcast(b.add(b.positions(own, axis, b.builder.getI32Type()), 1), shapeOf(matches));
  Value last = b.reduce(Reduction::Max, b.keepIf(matches, turns), axis);
  return b.select(b.compare(Predicate::Gt, dropAxis(b, last, axis), 0),
                  sumWhere(b, b.compare(Predicate::Eq, turns, last), updates, axis), table);
}

} // namespace gpipe
