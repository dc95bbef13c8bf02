// ONNX ops that become library calls: matrix products, convolutions and pooling.

#include "Node.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::rankOf;
using nn::Shape;
using nn::shapeOf;

Value matmul(Node &node) {
  nn::Builder &b = node.b;
  Value lhs = node.inputOfRank(0, 1), rhs = node.inputOfRank(1, 1);
  bool lhsIsVector = rankOf(lhs) == 1, rhsIsVector = rankOf(rhs) == 1;
  if (lhsIsVector)
    lhs = b.reshape(lhs, {1, nn::sizeOf(lhs)});
  if (rhsIsVector)
    rhs = b.reshape(rhs, {nn::sizeOf(rhs), 1});
  Shape shape = commonShape(shapeOf(lhs).drop_back(2), shapeOf(rhs).drop_back(2));

  Value result;
  if (rankOf(rhs) == 2) {
    // One tall product, so that the weight's gradient needs no sum over a batch.
    Shape tall{nn::product(shapeOf(lhs).drop_back()), shapeOf(lhs).back()};
    result = b.matmul(b.reshape(lhs, tall), rhs);
  } else {
    auto batched = [&](Value matrices) {
      Shape full = shape;
      llvm::append_range(full, shapeOf(matrices).take_back(2));
      return b.broadcast(matrices, full);
    };
    Value left = batched(lhs);
    result = b.matmul(left, batched(rhs));
  }
  if (!lhsIsVector)
    shape.push_back(shapeOf(lhs).drop_back().back());
  if (!rhsIsVector)
    shape.push_back(shapeOf(rhs).back());
  return b.reshape(result, shape);
}

Value gemm(Node &node) {
  nn::Builder &b = node.b;
  auto matrix = [&](size_t index, const char *transposed) {
    if (rankOf(node.input(index)) != 2)
      throw Error("input ", index, " is not a matrix");
    return node.integer(transposed, 0) != 0 ? b.swapLastAxes(node.input(index)) : node.input(index);
  };
  Value lhs = matrix(0, "transA");
  Value result = b.mul(b.matmul(lhs, matrix(1, "transB")), node.real("alpha", 1));
  return node.hasInput(2) ? b.add(result, b.mul(node.input(2), node.real("beta", 1))) : result;
}

/// ONNX puts channels before space, and `nn` after. `--nn-sink-transposes` cancels the pairs.
Value channelsLast(nn::Builder &b, Value image) { return b.moveAxis(image, 1, rankOf(image) - 1); }
Value channelsFirst(nn::Builder &b, Value image) { return b.moveAxis(image, rankOf(image) - 1, 1); }

ArrayRef<int64_t> spaceOf(Value image) { return shapeOf(image).drop_front().drop_back(); }

/// The attributes that convolutions and pools share, with an entry for each spatial axis.
struct Window {
  Window(Node &node, ArrayRef<int64_t> space, Shape windowSize)
      : size(std::move(windowSize)), strides(list(node, "strides", space.size(), 1)),
        dilations(list(node, "dilations", space.size(), 1)),
        autoPad(node.text("auto_pad", "NOTSET")) {
    if (space.size() > 3)
      throw Error("it has ", space.size(), " spatial axes, and at most 3 are supported");
    if (size.size() != space.size() || !inRange(size, 1))
      throw Error("kernel shape ", formatShape(size), " does not fit ", space.size(),
                  " spatial axes");
    if (!llvm::is_contained({"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}, autoPad))
      throw Error("auto_pad ", quote(autoPad), " is unknown");
    Shape pads = list(node, "pads", 2 * space.size(), 0);
    before.assign(pads.begin(), pads.begin() + space.size());
    after.assign(pads.begin() + space.size(), pads.end());
  }

  static bool inRange(ArrayRef<int64_t> values, int64_t least) {
    return llvm::all_of(values, [&](int64_t x) { return x >= least && llvm::isInt<24>(x); });
  }

  /// An attribute whose default is also its least value.
  static Shape list(Node &node, const char *name, size_t length, int64_t least) {
    Shape values = node.integers(name).value_or(Shape(length, least));
    if (values.size() != length || !inRange(values, least))
      throw Error(name, " must be ", length, " numbers of at least ", least, ", not ",
                  formatShape(values));
    return values;
  }

  bool keepsSize() const { return autoPad.starts_with("SAME"); }
  int64_t extent(size_t axis) const { return (size[axis] - 1) * dilations[axis] + 1; }

  void sharePadding(size_t axis, int64_t total) {
    int64_t half = llvm::divideFloorSigned(total, 2);
    before[axis] = autoPad == "SAME_UPPER" ? half : total - half;
    after[axis] = total - before[axis];
  }

  /// Applies `auto_pad`, and returns the number of windows along each axis.
  Shape slideOver(ArrayRef<int64_t> space, bool roundUp = false) {
    Shape counts;
    for (auto [axis, length] : llvm::enumerate(space)) {
      int64_t stride = strides[axis];
      if (keepsSize())
        sharePadding(axis,
                     std::max<int64_t>((length - 1) / stride * stride + extent(axis) - length, 0));
      int64_t slack = before[axis] + length + after[axis] - extent(axis);
      if (roundUp && !keepsSize())
        slack += stride - 1;
      if (slack < 0)
        throw Error("its window is larger than its padded input");
      counts.push_back(slack / stride + 1);
      if (roundUp && (counts.back() - 1) * stride >= before[axis] + length)
        --counts.back(); // No window starts in the padding after the input.
    }
    return counts;
  }

  nn::WindowAttr attribute(MLIRContext *context, ArrayRef<int64_t> padding) const {
    return nn::WindowAttr::get(context, size, strides, dilations, padding);
  }

  Shape size, strides, dilations, before, after;
  std::string autoPad;
};

RankedTensorType imageType(Value like, ArrayRef<int64_t> space, int64_t channels) {
  Shape shape{shapeOf(like).front()};
  llvm::append_range(shape, space);
  shape.push_back(channels);
  return nn::typeOf(like).clone(checkedShape(shape));
}

Value addBias(Node &node, Value image) {
  return channelsFirst(node.b, node.hasInput(2) ? node.b.add(image, node.input(2)) : image);
}

Value conv(Node &node) {
  nn::Builder &b = node.b;
  Value image = channelsLast(b, node.inputOfRank(0, 3));
  Value filter = channelsLast(b, node.inputOfRank(1, 3));
  Window window(node, spaceOf(image), Shape(spaceOf(filter)));
  Shape space = window.slideOver(spaceOf(image)), padding;
  // cuDNN pads both ends alike, so any excess is padded beforehand.
  for (int64_t axis = 0; axis < std::ssize(space); ++axis) {
    padding.push_back(std::min(window.before[axis], window.after[axis]));
    image = b.pad(image, axis + 1, window.before[axis] - padding.back(),
                  window.after[axis] - padding.back());
  }
  return addBias(node, b.make<nn::ConvOp>(imageType(image, space, shapeOf(filter).front()), image,
                                          filter, window.attribute(b.builder.getContext(), padding),
                                          node.integer("group", 1)));
}

Value convTranspose(Node &node) {
  nn::Builder &b = node.b;
  Value image = channelsLast(b, node.inputOfRank(0, 3));
  Value filter = channelsLast(b, node.inputOfRank(1, 3));
  ArrayRef<int64_t> space = spaceOf(image);
  Window window(node, space, Shape(spaceOf(filter)));
  Shape extra = Window::list(node, "output_padding", space.size(), 0);
  Shape asked = Window::list(node, "output_shape", space.size(), 0);

  // The library call crops both ends alike. The rest of the cropping, or padding, comes after.
  Shape computed, padding, wanted;
  for (auto [axis, length] : llvm::enumerate(space)) {
    int64_t full = (length - 1) * window.strides[axis] + window.extent(axis);
    if (node.has("output_shape") || window.keepsSize()) {
      int64_t target = node.has("output_shape") ? asked[axis] : length * window.strides[axis];
      int64_t excess = full + extra[axis] - target;
      window.sharePadding(axis, std::max<int64_t>(excess, 0));
      window.after[axis] += std::min<int64_t>(excess, 0);
    }
    int64_t cropAfter = window.after[axis] - extra[axis];
    padding.push_back(std::max<int64_t>(std::min(window.before[axis], cropAfter), 0));
    computed.push_back(full - 2 * padding.back());
    wanted.push_back(full - window.before[axis] - cropAfter);
  }
  int64_t groups = node.integer("group", 1);
  int64_t channels = nn::product(checkedShape({shapeOf(filter).back(), groups}));
  Value result =
      b.make<nn::ConvInputGradOp>(imageType(image, computed, channels), image, filter,
                                  window.attribute(b.builder.getContext(), padding), groups);
  for (int64_t axis = 0; axis < std::ssize(space); ++axis) {
    int64_t start = window.before[axis] - padding[axis];
    result =
        b.pad(result, axis + 1, 0, std::max<int64_t>(start + wanted[axis] - computed[axis], 0));
    result = b.slice(result, axis + 1, start, wanted[axis]);
  }
  return addBias(node, result);
}

/// How many elements each window along `axis` averages, shaped to broadcast over `pooled`.
Value windowCounts(Node &node, const Window &window, size_t axis, int64_t length, Value pooled) {
  bool countsPadding = node.integer("count_include_pad", 0) != 0;
  int64_t low = countsPadding ? -window.before[axis] : 0;
  int64_t high = countsPadding ? length + window.after[axis] : length;
  Shape shape(rankOf(pooled), 1);
  shape[axis + 1] = spaceOf(pooled)[axis];
  SmallVector<float> counts;
  for (int64_t index = 0; index < shape[axis + 1]; ++index) {
    int64_t start = index * window.strides[axis] - window.before[axis];
    auto tapsBelow = [&](int64_t bound) {
      return std::clamp<int64_t>(llvm::divideCeilSigned(bound - start, window.dilations[axis]), 0,
                                 window.size[axis]);
    };
    counts.push_back(static_cast<float>(tapsBelow(high) - tapsBelow(low)));
  }
  return node.b.constant(DenseElementsAttr::get(nn::typeOf(pooled).clone(shape), ArrayRef(counts)));
}

Value pool(Node &node, nn::Reduction kind) {
  nn::Builder &b = node.b;
  Value image = channelsLast(b, node.inputOfRank(0, 3));
  Window window(node, spaceOf(image), node.integers("kernel_shape").value_or(Shape{}));
  Shape space = window.slideOver(spaceOf(image), node.integer("ceil_mode", 0) != 0);
  Value pooled = b.make<nn::PoolOp>(imageType(image, space, shapeOf(image).back()), kind, image,
                                    window.attribute(b.builder.getContext(), window.before));
  if (kind == nn::Reduction::Sum) {
    Value count = b.full({}, nn::elementOf(pooled), 1);
    for (auto [axis, length] : llvm::enumerate(spaceOf(image)))
      count = b.mul(count, windowCounts(node, window, axis, length, pooled));
    pooled = b.div(pooled, count);
  }
  return channelsFirst(b, pooled);
}

} // namespace

void addLayerHandlers(HandlerTable &table) {
  table.add("MatMul", 7, matmul, "Floats only");
  table.add("Gemm", 7, gemm, "Floats only");
  table.add("Conv", 7, conv, "1 to 3 spatial axes");
  table.add("ConvTranspose", 7, convTranspose, "1 to 3 spatial axes");
  table.add(
      "MaxPool", 7, [](Node &n) { return pool(n, nn::Reduction::Max); },
      "1 to 3 spatial axes; first output only");
  table.add(
      "AveragePool", 7, [](Node &n) { return pool(n, nn::Reduction::Sum); }, "1 to 3 spatial axes");
}

} // namespace gpipe
