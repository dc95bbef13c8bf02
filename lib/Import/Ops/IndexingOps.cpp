// ONNX ops that pick, split or pad positions along axes.

#include "Import/Node.h"
#include "Import/Ops/Choices.h"
#include "Import/Ops/Compositions.h"
#include "nn/Numbers.h"

#include <numeric>

using namespace mlir;

namespace gpipe {
namespace {

using nn::Predicate;
using nn::rankOf;
using nn::Shape;
using nn::shapeOf;

/// ONNX's slicing. Bounds may be anything, the 64-bit extremes included.
Value sliceAxis(nn::Builder &b, Value x, int64_t axis, int64_t start, int64_t end, int64_t step) {
  if (step == 0)
    throw Error("a step is 0");
  int64_t size = shapeOf(x)[axis];
  if (size == 0)
    return x;
  step = std::clamp(step, -size, size);
  int64_t last = step > 0 ? size : size - 1;
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, last);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, step > 0 ? 0 : -1, last);
  return b.slice(x, axis, start, std::max<int64_t>(llvm::divideCeilSigned(end - start, step), 0),
                 step);
}

Value slice(Node &node) {
  Value x = node.input(0);
  Shape starts = node.integersFrom("starts", 1).value_or(Shape{});
  Shape ends = node.integersFrom("ends", 2).value_or(Shape{});
  Shape axes = node.integersFrom("axes", 3).value_or(nn::axisRange(0, std::ssize(starts)));
  Shape steps = node.integersFrom("steps", 4).value_or(Shape(starts.size(), 1));
  if (!llvm::all_equal({starts.size(), ends.size(), axes.size(), steps.size()}))
    throw Error("starts, ends, axes and steps differ in length");
  for (auto [axis, start, end, step] : llvm::zip(resolveAxes(axes, rankOf(x)), starts, ends, steps))
    x = sliceAxis(node.b, x, axis, start, end, step);
  return x;
}

/// Pieces of `piece` positions each, and a shorter last one.
Shape evenPieces(int64_t size, int64_t piece) {
  constexpr int64_t kMostPieces = 1 << 20;
  if (piece < 1 || size / piece > kMostPieces)
    throw Error("cannot split an axis of ", size, " into pieces of ", piece);
  Shape sizes(size / piece, piece);
  if (size % piece != 0)
    sizes.push_back(size % piece);
  return sizes;
}

SmallVector<Value, 0> splitAxis(nn::Builder &b, Value x, int64_t axis, const Shape &sizes) {
  int64_t total = shapeOf(x)[axis], start = 0;
  if (llvm::any_of(sizes, [&](int64_t size) { return size < 0 || size > total; }) ||
      std::reduce(sizes.begin(), sizes.end()) != total)
    throw Error("cannot split an axis of ", total, " into ", formatShape(sizes));
  SmallVector<Value, 0> pieces;
  for (int64_t size : sizes) {
    pieces.push_back(b.slice(x, axis, start, size));
    start += size;
  }
  return pieces;
}

Value split(Node &node) {
  Value x = node.input(0);
  int64_t axis = resolveAxis(node.integer("axis", 0), rankOf(x)), size = shapeOf(x)[axis];
  auto count = static_cast<int64_t>(node.outputs.size());
  std::optional<Shape> sizes = node.integersFrom("split", 1);
  if (!sizes) {
    sizes = evenPieces(size, std::max<int64_t>(llvm::divideCeilSigned(size, count), 1));
    sizes->resize(count);
  }
  if (sizes->size() != node.outputs.size())
    throw Error("it has ", count, " outputs for ", sizes->size(), " pieces");
  for (auto [output, piece] : llvm::zip(node.outputs, splitAxis(node.b, x, axis, *sizes)))
    output.tensor = piece;
  return {};
}

Value splitToSequence(Node &node) {
  Value x = node.input(0);
  int64_t axis = resolveAxis(node.integer("axis", 0), rankOf(x));
  bool listed = node.hasInput(1) && rankOf(node.input(1)) > 0;
  Shape sizes = listed ? node.knownIntegers(1)
                       : evenPieces(shapeOf(x)[axis], node.hasInput(1) ? node.knownInteger(1) : 1);
  auto &pieces = node.outputs[0].sequence.emplace(splitAxis(node.b, x, axis, sizes));
  if (!node.hasInput(1) && node.integer("keepdims", 1) == 0)
    for (Value &piece : pieces)
      piece = dropAxis(node.b, piece, axis);
  return {};
}

int64_t resolveIndex(int64_t index, int64_t size) {
  if (index < -size || index >= size)
    throw Error("index ", index, " is out of range for ", size, " entries");
  return index < 0 ? index + size : index;
}

Value sequenceAt(Node &node) {
  ArrayRef<Value> sequence = node.sequenceInput(0);
  return sequence[resolveIndex(node.knownInteger(1), static_cast<int64_t>(sequence.size()))];
}

Value indicesOf(Node &node) { return asIndices(node.b, node.input(1)); }

Value gather(Node &node) {
  Value table = node.input(0), indices = indicesOf(node);
  int64_t axis = resolveAxis(node.integer("axis", 0), rankOf(table));
  if (auto constant = indices.getDefiningOp<nn::ConstantOp>())
    for (nn::Number index : nn::toNumbers(cast<DenseElementsAttr>(constant.getValue()))) {
      int64_t position = resolveIndex(index.integer, shapeOf(table)[axis]);
      if (rankOf(indices) == 0)
        return dropAxis(node.b, node.b.slice(table, axis, position, 1), axis);
    }
  return node.b.gather(table, indices, axis);
}

Value gatherElements(Node &node) {
  Value table = node.input(0), indices = indicesOf(node);
  int64_t chosen = resolveAxis(node.integer("axis", 0), rankOf(table));
  if (rankOf(indices) != rankOf(table))
    throw Error("data and indices differ in rank");
  return takeAlong(node.b, table, indices, chosen);
}

Value gatherNd(Node &node) {
  nn::Builder &b = node.b;
  Value table = node.input(0), indices = indicesOf(node);
  int64_t shared = node.integer("batch_dims", 0), last = rankOf(indices) - 1;
  if (shared < 0 || shared > last || shapeOf(indices)[last] < 1 ||
      shared + shapeOf(indices)[last] > rankOf(table))
    throw Error("indices of shape ", formatShape(shapeOf(indices)), " do not fit data of shape ",
                formatShape(shapeOf(table)));
  SmallVector<Value> coordinates;
  for (int64_t axis = 0; axis < shared; ++axis)
    coordinates.push_back(b.positions(shapeOf(indices).drop_back(), axis, nn::elementOf(indices)));
  for (int64_t column = 0; column < shapeOf(indices)[last]; ++column)
    coordinates.push_back(columnOf(b, indices, column));
  return gatherPoints(b, table, coordinates);
}

Value oneHot(Node &node) {
  nn::Builder &b = node.b;
  Value values = node.input(2), labels = b.cast(node.input(0), b.builder.getI64Type());
  int64_t axis = resolveAxis(node.integer("axis", -1), rankOf(labels) + 1);
  double depth = std::trunc(node.knownScalar(1));
  if (!(depth >= 1 && depth <= INT32_MAX))
    throw Error("depth ", depth, " is out of range");
  labels = insertAxis(b, labels, axis);
  Value wrapped = b.add(labels, depth);
  labels = b.select(b.compare(Predicate::Lt, labels, 0), wrapped, labels);
  Shape shape(shapeOf(labels));
  shape[axis] = static_cast<int64_t>(depth);
  Value classes = b.positions(checkedShape(shape), axis, nn::elementOf(labels));
  values = b.reshape(values, 2);
  Value off = b.slice(values, 0, 0, 1), on = b.slice(values, 0, 1, 1);
  return b.select(b.compare(Predicate::Eq, classes, labels), on, off);
}

Value reverseSequence(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.inputOfRank(0, 2);
  Shape axes = resolveAxes({node.integer("time_axis", 0), node.integer("batch_axis", 1)}, 2);
  int64_t time = axes[0];
  Value lengths = insertAxis(b, b.reshape(indicesOf(node), shapeOf(x)[axes[1]]), time);
  Value steps = b.positions(shapeOf(x).take_front(2), time, nn::elementOf(lengths));
  Value mirrored = b.sub(b.add(lengths, -1), steps);
  Value sources = b.select(b.compare(Predicate::Lt, steps, lengths), mirrored, steps);
  return gatherPoints(b, x, coordinatesAlong(b, sources, time));
}

/// Pads with copies of the tensor's own elements.
Value padByCopying(nn::Builder &b, Value x, int64_t axis, int64_t before, int64_t after,
                   const std::string &mode) {
  int64_t size = shapeOf(x)[axis];
  if (size == 0)
    throw Error("an empty axis has nothing to pad with");
  if ((mode == "reflect" || mode == "wrap") &&
      std::max(before, after) > size - (mode == "reflect")) {
    // More than one copy on a side. A negative remainder counts from the end, as it should.
    Value positions = b.positions(before + size + after, 0, b.builder.getI64Type());
    Value offsets = b.add(positions, static_cast<double>(-before));
    return b.gather(x,
                    mode == "wrap" ? remainderOf(b, offsets, size)
                                   : reflectIndex(b, offsets, size, /*repeatsEnds=*/false),
                    axis);
  }
  auto border = [&](bool leading, int64_t width) {
    if (mode == "reflect")
      return b.slice(x, axis, leading ? width : size - 2, width, -1);
    if (mode == "wrap")
      return b.slice(x, axis, leading ? size - width : 0, width);
    if (mode != "edge")
      throw Error("mode ", quote(mode), " is unknown");
    Shape shape(shapeOf(x));
    shape[axis] = width;
    return b.broadcast(b.slice(x, axis, leading ? 0 : size - 1, 1), shape);
  };
  return b.concat({border(true, before), x, border(false, after)}, axis);
}

Value pad(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.input(0);
  Shape pads = node.integersFrom("pads", 1).value_or(Shape{});
  Shape axes =
      resolveAxes(node.integersFrom("axes", 3).value_or(nn::axisRange(0, rankOf(x))), rankOf(x));
  if (pads.size() != 2 * axes.size())
    throw Error("it needs two pads for each axis");
  std::string mode = node.text("mode", "constant");
  Value fill = node.hasInput(2) ? b.reshape(node.input(2), {})
                                : b.full({}, nn::elementOf(x), node.real("value", 0));
  for (auto [axis, before, after] : llvm::zip(axes, pads, ArrayRef(pads).drop_front(axes.size()))) {
    int64_t size = shapeOf(x)[axis];
    if (!llvm::isInt<32>(before) || !llvm::isInt<32>(after) || size + before + after < 0)
      throw Error("pads ", formatShape(pads), " are out of range");
    int64_t added = std::max<int64_t>(before, 0), appended = std::max<int64_t>(after, 0);
    x = added + appended > 0 && mode != "constant" ? padByCopying(b, x, axis, added, appended, mode)
                                                   : padWith(b, x, axis, added, appended, fill);
    x = b.slice(x, axis, added - before, size + before + after); // Negative pads crop.
  }
  return x;
}

} // namespace

void addIndexingHandlers(HandlerTable &table) {
  table.add("Slice", 7, slice);
  table.add("Split", 7, split);
  table.add("SplitToSequence", 11, splitToSequence);
  table.add("SequenceAt", 11, sequenceAt, "The position must be known at compile time");
  table.add("Gather", 7, gather);
  table.add("GatherElements", 11, gatherElements);
  table.add("GatherND", 11, gatherNd);
  table.add("OneHot", 9, oneHot);
  table.add("ReverseSequence", 10, reverseSequence);
  table.add("Pad", 7, pad);
}

} // namespace gpipe
