// ONNX ops that combine the elements under a sliding window, or spread them back out.

#include "Import/Ops/Compositions.h"
#include "Import/Ops/ScatterOps.h"
#include "Import/Ops/Window.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::BinaryKind;
using nn::Predicate;
using nn::product;
using nn::rankOf;
using nn::Reduction;
using nn::Shape;
using nn::shapeOf;

/// An image with its channels last, and the windows that a node slides over it.
struct Pooling {
  Pooling(Node &node, Value input)
      : b(node.b), image(channelsLast(b, input)),
        window(node, spaceOf(image), node.integers("kernel_shape").value_or(Shape{})),
        counts(window.slideOver(spaceOf(image), node.integer("ceil_mode", 0) != 0)) {}

  /// `values` has the image's shape.
  Value apply(Reduction kind, Value values) const {
    return b.make<nn::PoolOp>(imageType(values, counts, shapeOf(values).back()), kind, values,
                              window.attribute(b.builder.getContext(), window.before));
  }

  nn::Builder &b;
  Value image;
  Window window;
  Shape counts;
};

/// How many elements each window along `axis` averages, shaped to broadcast over `pooled`.
Value windowCounts(Node &node, const Window &window, size_t axis, int64_t length, Value pooled) {
  bool countsPadding = node.integer("count_include_pad", 0) != 0;
  int64_t low = countsPadding ? -window.before[axis] : 0;
  int64_t high = countsPadding ? length + window.after[axis] : length;
  SmallVector<float> counts;
  for (int64_t index = 0; index < spaceOf(pooled)[axis]; ++index) {
    int64_t start = index * window.strides[axis] - window.before[axis];
    auto tapsBelow = [&](int64_t bound) {
      return std::clamp<int64_t>(llvm::divideCeilSigned(bound - start, window.dilations[axis]), 0,
                                 window.size[axis]);
    };
    counts.push_back(static_cast<float>(tapsBelow(high) - tapsBelow(low)));
  }
  return realsAlong(node.b, counts, static_cast<int64_t>(axis) + 1, rankOf(pooled));
}

Value averagePool(Node &node) {
  nn::Builder &b = node.b;
  Pooling pooling(node, node.inputOfRank(0, 3));
  Value sums = pooling.apply(Reduction::Sum, pooling.image);
  Value count = b.full({}, nn::elementOf(sums), 1);
  for (auto [axis, length] : llvm::enumerate(spaceOf(pooling.image)))
    count = b.mul(count, windowCounts(node, pooling.window, axis, length, sums));
  return channelsFirst(b, b.div(sums, count));
}

Value lpPool(Node &node) {
  Pooling pooling(node, node.inputOfRank(0, 3));
  auto sum = [&](Value powers) { return pooling.apply(Reduction::Sum, powers); };
  return channelsFirst(node.b, lpNorm(node.b, pooling.image, node.integer("p", 2), sum));
}

/// [taps, windows]: the row-major index in `space` that each tap reads, or -1 in the padding.
Value tapSources(nn::Builder &b, const Window &window, ArrayRef<int64_t> space,
                 const Shape &counts) {
  Shape shape = window.size;
  shape.append(counts);
  Type index = b.builder.getI64Type();
  Value flat = b.full(checkedShape(shape), index, 0);
  Value inside = b.full(shape, b.builder.getI1Type(), 1);
  auto scaledPositions = [&](int64_t axis, int64_t factor) {
    return b.mul(b.positions(shape, axis, index), static_cast<double>(factor));
  };
  for (int64_t axis = 0; axis < std::ssize(space); ++axis) {
    Value start = b.add(scaledPositions(std::ssize(space) + axis, window.strides[axis]),
                        static_cast<double>(-window.before[axis]));
    Value position = b.add(start, scaledPositions(axis, window.dilations[axis]));
    inside = b.binary(BinaryKind::And, inside, isWithin(b, position, space[axis]));
    flat = b.add(b.mul(flat, static_cast<double>(space[axis])), position);
  }
  return b.reshape(b.select(inside, flat, b.fullLike(flat, -1)),
                   {product(window.size), product(counts)});
}

Value toColumnMajor(nn::Builder &b, Value index, ArrayRef<int64_t> space) {
  Value result = b.fullLike(index, 0);
  for (int64_t size : llvm::reverse(space)) {
    Value coordinate = remainderOf(b, index, size);
    result = b.add(b.mul(result, static_cast<double>(size)), coordinate);
    index = b.div(index, b.fullLike(index, static_cast<double>(size)));
  }
  return result;
}

/// Where in the whole input each window's first maximum is.
Value indicesOfMaxima(Node &node, const Pooling &pooling, Value maxima) {
  nn::Builder &b = node.b;
  ArrayRef<int64_t> space = spaceOf(pooling.image);
  int64_t samples = shapeOf(maxima)[0], channels = shapeOf(maxima)[1], area = product(space);
  Value sources = tapSources(b, pooling.window, space, pooling.counts);
  Value planes = b.reshape(channelsFirst(b, pooling.image), {samples, channels, area});
  Value taps = b.gather(planes, sources, 2);
  Value beaten = b.compare(Predicate::Lt, taps,
                           b.reshape(maxima, {samples, channels, 1, product(pooling.counts)}));
  Value ruledOut = b.binary(BinaryKind::Or, beaten, b.compare(Predicate::Lt, sources, 0));
  Value last = b.fullLike(sources, static_cast<double>(area - 1));
  Value found = b.reduce(Reduction::Min, b.select(ruledOut, last, sources), 2);
  if (node.integer("storage_order", 0) != 0)
    found = toColumnMajor(b, found, space);
  Value plane = b.reshape(b.positions(samples * channels, 0, nn::elementOf(found)),
                          {samples, channels, 1, 1});
  return b.reshape(b.add(found, b.mul(plane, static_cast<double>(area))), shapeOf(maxima));
}

Value maxPool(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.inputOfRank(0, 3);
  // The only integers that the op takes have 8 bits.
  Pooling pooling(node, b.cast(x, b.builder.getF32Type()));
  Value maxima = channelsFirst(b, pooling.apply(Reduction::Max, pooling.image));
  if (node.outputs.size() > 1)
    node.outputs[1].tensor = indicesOfMaxima(node, pooling, maxima);
  return b.cast(maxima, nn::elementOf(x));
}

Value maxUnpool(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.inputOfRank(0, 3), indices = asIndices(b, node.input(1));
  ArrayRef<int64_t> counts = shapeOf(x).drop_front(2);
  Window window(node, counts, node.integers("kernel_shape").value_or(Shape{}));
  Shape shape(shapeOf(x).take_front(2));
  for (auto [axis, count] : llvm::enumerate(counts))
    shape.push_back((count - 1) * window.strides[axis] + window.extent(axis) - window.before[axis] -
                    window.after[axis]);
  // ONNX's tests read the indices by the inferred shape, and ONNX Runtime by the given one.
  if (node.hasInput(2) && node.knownIntegers(2) != shape)
    throw Error("an output_shape other than ", formatShape(shape), " makes the indices ambiguous");
  if (shapeOf(indices) != shapeOf(x))
    throw Error("its input and its indices differ in shape");
  if (nn::sizeOf(x) == 0)
    return b.full(checkedShape(shape), nn::elementOf(x), 0);
  Value zeros = b.full({product(checkedShape(shape)), 1}, nn::elementOf(x), 0);
  // Only the windows of one plane can share a maximum.
  Targets targets{b.reshape(indices, {shape[0], shape[1], product(counts)}), product(shape)};
  Value updates = b.reshape(x, {shape[0], shape[1], product(counts), 1});
  return b.reshape(overwriteRows(b, zeros, targets, updates), shape);
}

Value columnsToImage(Node &node) {
  nn::Builder &b = node.b;
  Value columns = node.floatInput(0);
  Shape space = checkedShape(node.knownIntegers(1));
  Window window(node, space, checkedShape(node.knownIntegers(2)));
  Shape counts = checkedShape(window.slideOver(space));
  int64_t taps = product(window.size), windows = product(counts);
  if (rankOf(columns) != 3 || shapeOf(columns)[1] % taps != 0 || shapeOf(columns)[2] != windows)
    throw Error("shape ", formatShape(shapeOf(columns)), " does not hold ", windows, " blocks of ",
                formatShape(window.size));
  int64_t samples = shapeOf(columns)[0], channels = shapeOf(columns)[1] / taps;
  Value sources = tapSources(b, window, space, counts);
  Value blocks = b.reshape(columns, {samples, channels, taps, windows});
  Value inside = b.keepIf(b.compare(Predicate::Ge, sources, 0), blocks);
  Value planes = b.make<nn::ScatterAddOp>(
      nn::typeOf(columns).clone({samples, channels, product(space)}), inside, sources, 2);
  space.insert(space.begin(), {samples, channels});
  return b.reshape(planes, space);
}

/// The sum over neighbouring channels is a pool, if the channels are taken as space.
Value localResponseNorm(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.inputOfRank(0, 2);
  int64_t size = node.integer("size");
  if (size < 1 || !llvm::isInt<24>(size))
    throw Error("size ", size, " is out of range");
  Value squares =
      b.reshape(b.mul(x, x), {shapeOf(x)[0], shapeOf(x)[1], product(shapeOf(x).drop_front(2))});
  auto window = nn::WindowAttr::get(b.builder.getContext(), {size}, {1}, {1}, {(size - 1) / 2});
  Value sums = b.make<nn::PoolOp>(squares.getType(), Reduction::Sum, squares, window);
  Value energy =
      b.mul(b.reshape(sums, shapeOf(x)), node.real("alpha", 1e-4F) / static_cast<double>(size));
  Value base = b.add(energy, node.real("bias", 1));
  return b.mul(x, b.binary(BinaryKind::Pow, base, b.fullLike(x, -node.real("beta", 0.75F))));
}

} // namespace

void addPoolingHandlers(HandlerTable &table) {
  const char *limits = "1 to 3 spatial axes";
  table.add("AveragePool", 7, averagePool, limits);
  table.add("LpPool", 7, lpPool, limits);
  table.add("MaxPool", 7, maxPool, limits);
  table.add("MaxUnpool", 9, maxUnpool, "1 to 3 spatial axes; `output_shape` is the inferred one");
  table.add("Col2Im", 18, columnsToImage, "Floats only; 1 to 3 spatial axes");
  table.add("LRN", 7, localResponseNorm);
}

} // namespace gpipe
