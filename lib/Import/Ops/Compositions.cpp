#include "Import/Ops/Compositions.h"

#include "Import/Node.h"
#include "nn/Numbers.h"

using namespace mlir;

namespace gpipe {

using nn::BinaryKind;
using nn::Predicate;
using nn::rankOf;
using nn::Reduction;
using nn::Shape;
using nn::shapeOf;
using nn::UnaryKind;

Value dropAxis(nn::Builder &b, Value x, int64_t axis) {
  Shape shape(shapeOf(x));
  shape.erase(shape.begin() + axis);
  return b.reshape(x, shape);
}

Value insertAxis(nn::Builder &b, Value x, int64_t axis) {
  Shape shape(shapeOf(x));
  shape.insert(shape.begin() + axis, 1);
  return b.reshape(x, shape);
}

Value channelsLast(nn::Builder &b, Value image) { return b.moveAxis(image, 1, rankOf(image) - 1); }
Value channelsFirst(nn::Builder &b, Value image) { return b.moveAxis(image, rankOf(image) - 1, 1); }

Value realsAlong(nn::Builder &b, ArrayRef<float> values, int64_t axis, int64_t rank) {
  Shape shape(rank, 1);
  shape[axis] = std::ssize(values);
  auto type = RankedTensorType::get(shape, b.builder.getF32Type());
  return b.constant(DenseElementsAttr::get(type, values));
}

Value padWith(nn::Builder &b, Value x, int64_t axis, int64_t before, int64_t after, Value fill) {
  if (nn::uniformValue(fill) == 0)
    return b.pad(x, axis, before, after);
  Value inside = b.pad(b.full(shapeOf(x), b.builder.getI1Type(), 1), axis, before, after);
  return b.select(inside, b.pad(x, axis, before, after), fill);
}

Value isWithin(nn::Builder &b, Value index, int64_t size) {
  Value started = b.compare(Predicate::Ge, index, 0);
  return b.binary(BinaryKind::And, started,
                  b.compare(Predicate::Lt, index, static_cast<double>(size)));
}

Value remainderOf(nn::Builder &b, Value x, int64_t divisor) {
  Value whole = b.fullLike(x, static_cast<double>(divisor));
  return b.sub(x, b.mul(b.div(x, whole), whole));
}

Value reflectIndex(nn::Builder &b, Value index, int64_t size, bool repeatsEnds) {
  if (size == 1)
    return b.fullLike(index, 0);
  int64_t gap = repeatsEnds ? 1 : 0, period = 2 * (size - 1 + gap);
  Value positive = b.binary(BinaryKind::Max, index, b.sub(static_cast<double>(-gap), index));
  Value phase = remainderOf(b, positive, period);
  return b.binary(BinaryKind::Min, phase, b.sub(static_cast<double>(period - gap), phase));
}

Value shiftAlong(nn::Builder &b, Value x, int64_t axis, int64_t distance, Value fill) {
  int64_t on = std::max<int64_t>(distance, 0), back = on - distance;
  return padWith(b, b.slice(x, axis, back, shapeOf(x)[axis] - on - back), axis, on, back, fill);
}

Value scanByShifts(nn::Builder &b, BinaryKind kind, Value x, int64_t axis, bool reverse,
                   Value neutral) {
  for (int64_t distance = 1; distance < shapeOf(x)[axis]; distance *= 2)
    x = b.binary(kind, x, shiftAlong(b, x, axis, reverse ? -distance : distance, neutral));
  return x;
}

Value multiplyAlong(nn::Builder &b, Value x, ArrayRef<int64_t> axes) {
  Value one = b.full({}, nn::elementOf(x), 1);
  for (int64_t axis : axes) {
    if (shapeOf(x)[axis] == 0)
      x = padWith(b, x, axis, 0, 1, one);
    while (int64_t half = shapeOf(x)[axis] / 2) {
      int64_t rest = shapeOf(x)[axis] - half;
      Value upper = padWith(b, b.slice(x, axis, rest, half), axis, 0, rest - half, one);
      x = b.mul(b.slice(x, axis, 0, rest), upper);
    }
  }
  return x;
}

Value positionOfExtreme(nn::Builder &b, Reduction kind, Value x, int64_t axis, bool last) {
  Value positions = b.positions(shapeOf(x), axis, b.builder.getI64Type());
  Value worst = b.fullLike(positions, last ? 0 : static_cast<double>(shapeOf(x)[axis] - 1));
  Value isExtreme = b.compare(Predicate::Eq, x, b.reduce(kind, x, axis));
  if (nn::isFloat(x)) // Any NaN is the extreme, and equals nothing.
    isExtreme = b.binary(BinaryKind::Or, isExtreme, b.compare(Predicate::Ne, x, x));
  return b.reduce(last ? Reduction::Max : Reduction::Min, b.select(isExtreme, positions, worst),
                  axis);
}

Value lpNorm(nn::Builder &b, Value x, int64_t p, function_ref<Value(Value)> sum) {
  if (p < 1)
    throw Error("p is ", p, ", and must be at least 1");
  if (p == 1)
    return sum(b.unary(UnaryKind::Abs, x));
  auto raise = [&](Value base, double exponent) {
    return b.binary(BinaryKind::Pow, base, b.fullLike(base, exponent));
  };
  auto exponent = static_cast<double>(p);
  Value total = sum(p == 2 ? b.mul(x, x) : raise(b.unary(UnaryKind::Abs, x), exponent));
  // The root's slope at zero is infinite. This changes no value, and stops that gradient.
  total = b.keepIf(b.compare(Predicate::Ne, total, 0), total);
  return p == 2 ? b.unary(UnaryKind::Sqrt, total) : raise(total, 1 / exponent);
}

Value multiplyMatrices(nn::Builder &b, Value lhs, Value rhs) {
  if (nn::isFloat(lhs))
    return b.matmul(lhs, rhs);
  int64_t rank = rankOf(lhs);
  if (shapeOf(lhs).back() != shapeOf(rhs)[rank - 2])
    throw Error("cannot multiply ", formatShape(shapeOf(lhs)), " by ", formatShape(shapeOf(rhs)));
  // The terms are summed in the kernel that computes them, so they take no memory.
  Value rows = insertAxis(b, lhs, rank - 1);
  Value terms = b.mul(rows, insertAxis(b, b.swapLastAxes(rhs), rank - 2));
  return dropAxis(b, b.reduceRows(Reduction::Sum, terms), rank);
}

Value asIndices(nn::Builder &b, Value x) {
  if (nn::isFloat(x))
    throw Error("indices must be integers");
  return b.cast(x, b.builder.getI64Type());
}

SmallVector<Value> coordinatesAlong(nn::Builder &b, Value indices, int64_t axis) {
  return llvm::map_to_vector(llvm::seq(rankOf(indices)), [&](int64_t other) {
    return other == axis ? indices : b.positions(shapeOf(indices), other, nn::elementOf(indices));
  });
}

Value flatIndex(nn::Builder &b, ArrayRef<Value> coordinates, ArrayRef<int64_t> shape, Value table) {
  auto isConstant = [](Value x) { return x.getDefiningOp<nn::ConstantOp>(); };
  // Shapes may depend on a lookup of constants, which must then fold.
  if (isConstant(table) && llvm::all_of(coordinates, isConstant))
    return expandFlatIndex(b, coordinates, shape);
  return b.make<nn::FlatIndexOp>(coordinates.front().getType(), coordinates, shape);
}

Value columnOf(nn::Builder &b, Value points, int64_t column) {
  int64_t last = rankOf(points) - 1;
  auto concat = points.getDefiningOp<nn::ConcatOp>();
  if (concat && static_cast<int64_t>(concat.getAxis()) == last)
    for (Value part : concat.getInputs()) {
      if (column < shapeOf(part).back())
        return columnOf(b, part, column);
      column -= shapeOf(part).back();
    }
  return asIndices(b, dropAxis(b, b.slice(points, last, column, 1), last));
}

Value expandFlatIndex(nn::Builder &b, ArrayRef<Value> coordinates, ArrayRef<int64_t> shape) {
  Value flat = b.fullLike(coordinates.front(), 0);
  Value valid = b.full(shapeOf(flat), b.builder.getI1Type(), 1);
  for (auto [given, size] : llvm::zip_equal(coordinates, shape)) {
    auto extent = static_cast<double>(size);
    Value wrapped = b.add(given, extent);
    Value coordinate = b.select(b.compare(Predicate::Lt, given, 0), wrapped, given);
    valid = b.binary(BinaryKind::And, valid, isWithin(b, coordinate, size));
    flat = b.add(b.mul(flat, extent), coordinate);
  }
  // A bad coordinate could land on another entry.
  return b.select(valid, flat, b.fullLike(flat, static_cast<double>(nn::product(shape))));
}

Value gatherPoints(nn::Builder &b, Value table, ArrayRef<Value> coordinates) {
  ArrayRef<int64_t> leading = shapeOf(table).take_front(coordinates.size());
  Value flat = flatIndex(b, coordinates, leading, table);
  Shape rows{nn::product(leading)};
  llvm::append_range(rows, shapeOf(table).drop_front(leading.size()));
  return b.gather(b.reshape(table, rows), flat, 0);
}

Value scaleAndShiftChannels(Node &node, Value image) {
  Value scaled = node.b.mul(image, node.b.alongChannels(node.input(1), image));
  return node.b.add(scaled, node.b.alongChannels(node.input(2), image));
}

nn::BinaryOp asBinary(Value value, nn::BinaryKind kind) {
  auto op = value ? value.getDefiningOp<nn::BinaryOp>() : nullptr;
  return op && op.getKind() == kind ? op : nullptr;
}

} // namespace gpipe
