// ONNX's RoiAlign and DeformConv, which read images between their pixels.

#include "Import/Ops/Compositions.h"
#include "Import/Ops/Window.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

struct Neighbour {
  Value index, weight;
};

/// The two pixels around each position of an axis. One outside the image has no weight.
std::array<Neighbour, 2> neighboursOf(nn::Builder &b, Value positions, int64_t size) {
  Value below = b.unary(UnaryKind::Floor, positions), fraction = b.sub(positions, below);
  auto at = [&](Value place, Value weight) {
    Value isInside = isWithin(b, place, size);
    return Neighbour{b.cast(b.keepIf(isInside, place), b.builder.getI64Type()),
                     b.keepIf(isInside, weight)};
  };
  return {at(below, b.sub(1, fraction)), at(b.add(below, 1), fraction)};
}

/// The four weighted pixels around each point. `first` are the points' other coordinates.
SmallVector<Value> weightedCorners(nn::Builder &b, Value image, ArrayRef<Value> first,
                                   ArrayRef<Neighbour> rows, ArrayRef<Neighbour> columns) {
  SmallVector<Value> terms;
  for (Neighbour row : rows)
    for (Neighbour column : columns) {
      Value weight = b.mul(row.weight, column.weight);
      SmallVector<Value> coordinates(first);
      coordinates.append({row.index, column.index});
      for (Value &coordinate : coordinates)
        coordinate = b.broadcast(coordinate, shapeOf(weight));
      terms.push_back(
          b.mul(gatherPoints(b, image, coordinates), insertAxis(b, weight, rankOf(weight))));
    }
  return terms;
}

Value foldTerms(nn::Builder &b, BinaryKind kind, ArrayRef<Value> terms) {
  Value result = terms.front();
  for (Value term : terms.drop_front())
    result = b.binary(kind, result, term);
  return result;
}

/// The samples of each box along one axis, as [boxes, bins, samples].
struct BinSamples {
  BinSamples(Node &node, int64_t column, int64_t bins, int64_t size, bool shiftsByHalf) {
    nn::Builder &b = node.b;
    int64_t boxes = shapeOf(node.input(1))[0], ratio = node.integer("sampling_ratio", 0);
    auto edge = [&](int64_t own) {
      Value scaled = b.mul(b.slice(node.floatInput(1), 1, own, 1), node.real("spatial_scale", 1));
      return b.reshape(b.add(scaled, shiftsByHalf ? -0.5 : 0), {boxes, 1, 1});
    };
    Value start = edge(column), span = b.sub(edge(column + 2), start);
    span = shiftsByHalf ? span : b.binary(BinaryKind::Max, span, b.fullLike(span, 1));
    Value width = b.div(span, b.fullLike(span, static_cast<double>(bins)));
    count =
        ratio > 0 ? b.fullLike(width, static_cast<double>(ratio)) : b.unary(UnaryKind::Ceil, width);
    // Without a ratio, there is room for a box a little larger than the image.
    Shape shape{boxes, bins, ratio > 0 ? ratio : llvm::divideCeilSigned(size + 2, bins) + 1};
    auto along = [&](int64_t axis) {
      return b.cast(b.positions(checkedShape(shape), axis, b.builder.getI64Type()),
                    elementOf(start));
    };
    Value divisor = b.binary(BinaryKind::Max, count, b.fullLike(count, 1));
    Value positions = b.add(b.add(start, b.mul(along(1), width)),
                            b.div(b.mul(b.add(along(2), 0.5), width), divisor));
    isTaken = b.compare(Predicate::Lt, along(2), count);
    auto extent = static_cast<double>(size);
    Value isNear = b.binary(BinaryKind::And, b.compare(Predicate::Ge, positions, -1),
                            b.compare(Predicate::Le, positions, extent));
    positions = b.binary(BinaryKind::Min, b.unary(UnaryKind::Relu, positions),
                         b.fullLike(positions, extent - 1));
    neighbours = neighboursOf(b, positions, size);
    for (Neighbour &own : neighbours) {
      own.weight = b.keepIf(b.binary(BinaryKind::And, isNear, isTaken), own.weight);
      // A larger box becomes a lookup outside the image, which is reported.
      if (ratio <= 0)
        own.index = b.select(b.compare(Predicate::Gt, count, static_cast<double>(shape[2])),
                             b.fullLike(own.index, extent), own.index);
    }
  }

  /// Among the five axes [boxes, rows, columns, samples down, samples across].
  void placeOn(nn::Builder &b, int64_t axis) {
    Shape shape{shapeOf(isTaken)[0], 1, 1, 1, 1};
    shape[axis] = shapeOf(isTaken)[1];
    shape[axis + 2] = shapeOf(isTaken)[2];
    for (Value *own : {&isTaken, &neighbours[0].index, &neighbours[0].weight, &neighbours[1].index,
                       &neighbours[1].weight})
      *own = b.reshape(*own, shape);
  }

  Value count, isTaken;
  std::array<Neighbour, 2> neighbours;
};

Value roiAlign(Node &node, const char *defaultMode) {
  nn::Builder &b = node.b;
  Value image = node.floatInput(0), numbers = asIndices(b, node.input(2));
  int64_t height = node.integer("output_height", 1), width = node.integer("output_width", 1);
  std::string mode = node.text("mode", "avg"),
              coordinates = node.text("coordinate_transformation_mode", defaultMode);
  if (rankOf(image) != 4 || shapeOf(node.input(1)) != ArrayRef<int64_t>{sizeOf(numbers), 4} ||
      std::min(height, width) < 1 || (mode != "avg" && mode != "max"))
    throw Error("it needs images, boxes with an image's number each, and a mode of avg or max");
  int64_t boxes = sizeOf(numbers);
  BinSamples down(node, 1, height, shapeOf(image)[2], coordinates == "half_pixel");
  BinSamples across(node, 0, width, shapeOf(image)[3], coordinates == "half_pixel");
  down.placeOn(b, 1);
  across.placeOn(b, 2);
  SmallVector<Value> terms =
      weightedCorners(b, channelsLast(b, image), b.reshape(numbers, {boxes, 1, 1, 1, 1}),
                      down.neighbours, across.neighbours);
  Value result, count = b.reshape(b.mul(down.count, across.count), {boxes, 1, 1, 1, 1, 1});
  if (mode == "avg") {
    result = b.div(b.reduce(Reduction::Sum, foldTerms(b, BinaryKind::Add, terms), {3, 4}),
                   b.binary(BinaryKind::Max, count, b.fullLike(count, 1)));
  } else {
    Value largest = foldTerms(b, BinaryKind::Max, terms);
    Value isTaken = insertAxis(b, b.binary(BinaryKind::And, down.isTaken, across.isTaken), 5);
    result = b.reduce(Reduction::Max, b.select(isTaken, largest, b.fullLike(largest, -INFINITY)),
                      {3, 4});
    result = b.keepIf(b.compare(Predicate::Gt, result, -INFINITY), result);
  }
  return channelsFirst(b, b.reshape(result, {boxes, height, width, shapeOf(image)[1]}));
}

/// Samples each window's taps, and multiplies them by the filter in one GEMM for each group.
Value deformConv(Node &node) {
  nn::Builder &b = node.b;
  Value image = node.floatInput(0), filter = node.floatInput(1);
  if (rankOf(image) != 4 || rankOf(filter) != 4)
    throw Error("it needs 2 spatial axes");
  int64_t samples = shapeOf(image)[0], channels = shapeOf(image)[1], outputs = shapeOf(filter)[0];
  int64_t groups = node.integer("group", 1), sets = node.integer("offset_group", 1);
  if (std::min(groups, sets) < 1 || channels % sets != 0 || outputs % groups != 0 ||
      channels % groups != 0 || shapeOf(filter)[1] != channels / groups)
    throw Error("its groups do not divide its channels");
  Window window(node, shapeOf(image).drop_front(2), Shape(shapeOf(filter).drop_front(2)));
  Shape space = window.slideOver(shapeOf(image).drop_front(2));
  // As [samples, rows, columns, taps down, taps across, sets of offsets, ...].
  auto byPoint = [&](Value planes, int64_t parts) {
    return b.transpose(b.reshape(planes, {samples, sets, window.size[0], window.size[1], parts,
                                          space[0], space[1]}),
                       {0, 5, 6, 2, 3, 1, 4});
  };
  Value offsets = byPoint(node.floatInput(2), 2);
  Shape points(shapeOf(offsets).drop_back());
  auto along = [&](int64_t axis) { return b.positions(points, axis, b.builder.getI64Type()); };
  auto neighbours = [&](int64_t axis) {
    Value regular = b.add(b.mul(along(1 + axis), static_cast<double>(window.strides[axis])),
                          b.mul(along(3 + axis), static_cast<double>(window.dilations[axis])));
    regular = b.cast(b.add(regular, static_cast<double>(-window.before[axis])), elementOf(image));
    return neighboursOf(b, b.add(regular, dropAxis(b, b.slice(offsets, 6, axis, 1), 6)),
                        shapeOf(image)[2 + axis]);
  };
  Value planes = b.moveAxis(
      b.reshape(image, {samples, sets, channels / sets, shapeOf(image)[2], shapeOf(image)[3]}), 2,
      4);
  std::array rows = neighbours(0), columns = neighbours(1);
  Value taps = foldTerms(b, BinaryKind::Add,
                         weightedCorners(b, planes, {along(0), along(5)}, rows, columns));
  if (node.hasInput(4))
    taps = b.mul(taps, byPoint(node.floatInput(4), 1));
  int64_t pixels = samples * product(space), count = product(window.size),
          depth = channels / groups;
  taps = b.reshape(b.moveAxis(b.reshape(taps, {pixels, count, groups, depth}), 2, 0),
                   {groups, pixels, count * depth});
  Value matrices = b.reshape(channelsLast(b, filter), {groups, outputs / groups, count * depth});
  Value result = b.reshape(b.moveAxis(b.matmul(taps, b.swapLastAxes(matrices)), 0, 1),
                           {samples, space[0], space[1], outputs});
  return channelsFirst(b, node.hasInput(3) ? b.add(result, node.floatInput(3)) : result);
}

} // namespace

void addSamplingHandlers(HandlerTable &table) {
  const char *limits =
      "Without a `sampling_ratio`, a box much larger than its image stops the step";
  table.add("RoiAlign", 10, [](Node &n) { return roiAlign(n, "output_half_pixel"); }, limits);
  table.add("RoiAlign", 16, [](Node &n) { return roiAlign(n, "half_pixel"); }, limits);
  table.add("DeformConv", 19, deformConv, "2 spatial axes");
}

} // namespace gpipe
