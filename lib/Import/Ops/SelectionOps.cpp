// The ONNX ops that keep some elements, so that their results' sizes depend on the data.

#include "Import/Bounded/Sizes.h"
#include "Import/Ops/Compositions.h"
#include "nn/Numbers.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// The row-major positions at which a condition holds, in order, and then zeros.
struct Kept {
  Kept(Node &node, Value condition, int64_t most) {
    nn::Builder &b = node.b;
    Value flags = b.cast(b.reshape(condition, sizeOf(condition)), b.builder.getI32Type());
    size = node.sizes->found(b.sumAll(flags), static_cast<double>(most));
    positions =
        node.sizes
            ->bounded(b.sort(flags, std::min(size.bound, sizeOf(flags)), /*descending=*/true), size)
            .tensor;
  }

  AxisSize size;
  Value positions;
};

void giveBounded(Node &node, size_t output, Value tensor, ArrayRef<AxisSize> sizes) {
  if (output < node.outputs.size())
    node.outputs[output] = node.sizes->bounded(tensor, sizes);
}

/// Without an `axis`, input 0 is flattened, which must keep its real elements first.
GraphValue alongAxis(Node &node, int64_t &axis) {
  GraphValue x = node.anyInput(0);
  axis = node.has("axis") ? resolveAxis(node.integer("axis"), rankOf(node.input(0))) : 0;
  if (node.has("axis") || rankOf(node.input(0)) == 1)
    return x;
  Value flat = node.b.reshape(x.tensor, sizeOf(x.tensor));
  if (x.counts.empty())
    return {flat};
  AxisSizes own = Sizes::of(x);
  if (llvm::any_of(llvm::drop_begin(own), [](AxisSize size) { return size.count != nullptr; }))
    throw Error("it cannot flatten a tensor with a later axis whose size depends on the data");
  Value count =
      node.b.mul(node.sizes->countOf(own[0]), static_cast<double>(innerSize(x.tensor, 0)));
  return node.sizes->bounded(flat, node.sizes->found(count, static_cast<double>(sizeOf(flat))));
}

Value nonZero(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.input(0);
  Kept kept(node, b.cast(x, b.builder.getI1Type()), sizeOf(x));
  SmallVector<Value> rows;
  for (int64_t axis = 0; axis < rankOf(x) && kept.size.bound > 0; ++axis) {
    Value outer =
        b.div(kept.positions, b.fullLike(kept.positions, static_cast<double>(innerSize(x, axis))));
    rows.push_back(insertAxis(b, remainderOf(b, outer, shapeOf(x)[axis]), 0));
  }
  giveBounded(node, 0,
              rows.empty() ? b.full({rankOf(x), kept.size.bound}, b.builder.getI64Type(), 0)
                           : b.concat(rows, 0),
              {{rankOf(x)}, kept.size});
  return {};
}

Value compress(Node &node) {
  int64_t axis = 0;
  GraphValue x = alongAxis(node, axis);
  Value condition = node.input(1);
  if (rankOf(condition) != 1)
    throw Error("its condition must be a vector");
  AxisSizes sizes = Sizes::of(x);
  int64_t most = std::min(sizeOf(condition), sizes[axis].bound);
  Kept kept(node, node.b.slice(condition, 0, 0, most), most);
  sizes[axis] = kept.size;
  giveBounded(node, 0, node.b.gather(x.tensor, kept.positions, axis), sizes);
  return {};
}

/// The stable order of a matrix's rows, column by column from the last, with the dead ones last.
Value orderOfRows(nn::Builder &b, Value rows, Value isLive) {
  constexpr int64_t kMostColumns = 256;
  int64_t count = shapeOf(rows)[0], width = shapeOf(rows)[1];
  if (width > kMostColumns)
    throw Error("it compares slices of at most ", kMostColumns, " elements");
  Value order = b.positions(count, 0, b.builder.getI64Type());
  auto refine = [&](Value keys, bool descending) {
    keys = elementOf(keys).isInteger(1) ? b.cast(keys, b.builder.getI32Type()) : keys;
    order = b.gather(order, b.sort(b.gather(keys, order, 0), count, descending), 0);
  };
  for (int64_t column = width - 1; column >= 0; --column)
    refine(b.reshape(b.slice(rows, 1, column, 1), count), false);
  if (isLive)
    refine(isLive, true);
  return order;
}

Value unique(Node &node) {
  nn::Builder &b = node.b;
  Sizes &sizes = *node.sizes;
  int64_t axis = 0;
  GraphValue x = alongAxis(node, axis);
  AxisSizes own = Sizes::of(x);
  AxisSize all = own[axis];
  int64_t count = all.bound;
  if (sizeOf(x.tensor) == 0)
    throw Error("its input is empty");
  Value rows = b.reshape(b.moveAxis(x.tensor, axis, 0), {count, sizeOf(x.tensor) / count});
  Value isLive = sizes.isLive(all, 0, 1),
        order = orderOfRows(b, rows, all.count ? isLive : Value());
  Value sorted = b.gather(rows, order, 0), one = sizes.countOf({1});
  Value differs =
      b.compare(Predicate::Ne, b.slice(sorted, 0, 1, count - 1), b.slice(sorted, 0, 0, count - 1));
  Value changes =
      b.reshape(b.reduceRows(Reduction::Max, b.cast(differs, elementOf(one))), count - 1);
  Value isFirst = b.keepIf(isLive, padWith(b, changes, 0, 1, 0, one));
  Kept starts(node, isFirst, count);
  int64_t room = starts.size.bound;
  Value isKept = sizes.isLive(starts.size, 0, 1);
  Value ends = b.select(isKept, starts.positions, sizes.countOf(all));
  Value counts =
      b.sub(padWith(b, b.slice(ends, 0, 1, room - 1), 0, 0, 1, sizes.countOf(all)), ends);
  Value firsts = b.gather(order, starts.positions, 0);
  Value groups = b.gather(b.unary(UnaryKind::Relu, b.add(b.make<ScanOp>(isFirst), -1)),
                          b.sort(order, count), 0);
  if (node.integer("sorted", 1) == 0) {
    Value byPlace = b.sort(b.select(isKept, firsts, sizes.countOf({count})), room);
    firsts = b.gather(firsts, byPlace, 0);
    counts = b.gather(counts, byPlace, 0);
    groups = b.gather(b.sort(byPlace, room), groups, 0);
  }
  own[axis] = starts.size;
  giveBounded(node, 0, b.gather(x.tensor, firsts, axis), own);
  giveBounded(node, 1, firsts, starts.size);
  giveBounded(node, 2, groups, all);
  giveBounded(node, 3, counts, starts.size);
  return {};
}

/// As two lower and two upper coordinates.
Value cornersOf(Node &node, Value boxes) {
  nn::Builder &b = node.b;
  Value first = b.slice(boxes, 2, 0, 2), second = b.slice(boxes, 2, 2, 2);
  if (node.integer("center_point_box", 0) != 0)
    return b.concat({b.sub(first, b.mul(second, 0.5)), b.add(first, b.mul(second, 0.5))}, 2);
  return b.concat(
      {b.binary(BinaryKind::Min, first, second), b.binary(BinaryKind::Max, first, second)}, 2);
}

Value suppressNonMaxima(Node &node) {
  nn::Builder &b = node.b;
  Value boxes = node.floatInput(0), scores = node.floatInput(1);
  if (rankOf(boxes) != 3 || rankOf(scores) != 3 || shapeOf(boxes)[2] != 4 ||
      shapeOf(boxes)[0] != shapeOf(scores)[0])
    throw Error("boxes of ", formatShape(shapeOf(boxes)), " do not suit scores of ",
                formatShape(shapeOf(scores)));
  AxisSizes ofBoxes = Sizes::of(node.anyInput(0)), ofScores = Sizes::of(node.anyInput(1));
  ofBoxes[1] = ofScores[2] = node.sizes->common(ofBoxes[1], ofScores[2]);
  boxes = node.sizes->bounded(boxes, ofBoxes).tensor;
  GraphValue live =
      node.sizes->bounded(b.full(shapeOf(scores), b.builder.getI1Type(), 1), ofScores);
  scores = node.sizes->bounded(scores, ofScores).tensor;
  int64_t images = shapeOf(scores)[0], classes = shapeOf(scores)[1], count = shapeOf(scores)[2];
  int64_t most = std::clamp<int64_t>(node.hasInput(2) ? node.knownInteger(2) : 0, 0, count);
  if (sizeOf(scores) == 0 || most == 0)
    return b.full({0, 3}, b.builder.getI64Type(), 0);

  Value passes = node.hasInput(4)
                     ? b.binary(BinaryKind::And, live.tensor,
                                b.compare(Predicate::Gt, scores, b.reshape(node.floatInput(4), {})))
                     : live.tensor;
  Value order = b.sort(scores, count, /*descending=*/true);
  Value inOrder = gatherPoints(b, cornersOf(node, boxes),
                               {b.positions(shapeOf(order), 0, elementOf(order)), order});
  Value survivors = b.make<SuppressOp>(
      b.reshape(inOrder, {images * classes, count, 4}),
      b.reshape(gatherPoints(b, passes, coordinatesAlong(b, order, 2)), {images * classes, count}),
      APFloat(static_cast<float>(node.hasInput(3) ? node.knownScalar(3) : 0)), most);
  Kept kept(node, survivors, images * classes * most);
  auto quotient = [&](int64_t divisor) {
    return b.div(kept.positions, b.fullLike(kept.positions, static_cast<double>(divisor)));
  };
  SmallVector<Value> columns{quotient(classes * count), remainderOf(b, quotient(count), classes),
                             b.gather(b.reshape(order, sizeOf(order)), kept.positions, 0)};
  for (Value &column : columns)
    column = insertAxis(b, column, 1);
  giveBounded(node, 0, b.concat(columns, 1), {kept.size, {3}});
  return {};
}

} // namespace

void addSelectionHandlers(HandlerTable &table) {
  table.add("NonZero", 9, nonZero);
  table.add("Compress", 9, compress);
  table.add("Unique", 11, unique, "Slices of at most 256 elements");
  table.add("NonMaxSuppression", 10, suppressNonMaxima,
            "The most boxes and the threshold of overlap are known at compile time");
}

} // namespace gpipe
