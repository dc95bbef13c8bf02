#include "Import/Ops/Window.h"

using namespace mlir;

namespace gpipe {

using nn::Shape;
using nn::shapeOf;

RankedTensorType imageType(Value like, ArrayRef<int64_t> space, int64_t channels) {
  Shape shape{shapeOf(like).front()};
  llvm::append_range(shape, space);
  shape.push_back(channels);
  return nn::typeOf(like).clone(checkedShape(shape));
}

static bool inRange(ArrayRef<int64_t> values, int64_t least) {
  return llvm::all_of(values, [&](int64_t x) { return x >= least && llvm::isInt<24>(x); });
}

Window::Window(Node &node, ArrayRef<int64_t> space, Shape windowSize)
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

Shape Window::list(Node &node, const char *name, size_t length, int64_t least) {
  Shape values = node.integers(name).value_or(Shape(length, least));
  if (values.size() != length || !inRange(values, least))
    throw Error(name, " must be ", length, " numbers of at least ", least, ", not ",
                formatShape(values));
  return values;
}

void Window::sharePadding(size_t axis, int64_t total) {
  int64_t half = llvm::divideFloorSigned(total, 2);
  before[axis] = autoPad == "SAME_UPPER" ? half : total - half;
  after[axis] = total - before[axis];
}

Shape Window::slideOver(ArrayRef<int64_t> space, bool roundUp) {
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

} // namespace gpipe
