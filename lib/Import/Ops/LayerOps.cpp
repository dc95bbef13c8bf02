// ONNX ops that become library calls: GEMMs and convolutions.

#include "Import/Ops/Compositions.h"
#include "Import/Ops/Experts.h"
#include "Import/Ops/Window.h"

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
    // One tall GEMM, so that the weight's gradient needs no sum over a batch.
    Shape tall{nn::product(shapeOf(lhs).drop_back()), shapeOf(lhs).back()};
    result = multiplyMatrices(b, b.reshape(lhs, tall), rhs);
  } else {
    auto batched = [&](Value matrices) {
      Shape full = shape;
      llvm::append_range(full, shapeOf(matrices).take_back(2));
      return b.broadcast(matrices, full);
    };
    Value left = batched(lhs), right = batched(rhs);
    result = multiplyByChosen(b, left, right);
    if (!result)
      result = multiplyMatrices(b, left, right);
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
  auto scaled = [&](Value x, const char *name) {
    float factor = node.real(name, 1);
    if (!nn::isFloat(x) && (factor != std::trunc(factor) || std::abs(factor) > 0x1p31F))
      throw Error(name, " must be an integer, like the matrices");
    return b.mul(x, factor);
  };
  Value result = scaled(multiplyMatrices(b, lhs, matrix(1, "transB")), "alpha");
  return node.hasInput(2) ? b.add(result, scaled(node.input(2), "beta")) : result;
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

} // namespace

void addLayerHandlers(HandlerTable &table) {
  table.add("MatMul", 7, matmul);
  table.add("Gemm", 7, gemm);
  table.add("Conv", 7, conv, "1 to 3 spatial axes");
  table.add("ConvTranspose", 7, convTranspose, "1 to 3 spatial axes");
}

} // namespace gpipe
