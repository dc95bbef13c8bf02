// ONNX's Resize, as lookups along one axis after another.

#include "Node.h"

#include <cmath>

using namespace mlir;

namespace gpipe {
namespace {

using nn::Shape;
using nn::shapeOf;

struct ResizedAxis {
  int64_t axis, from, to;
  float scale;
};

/// Where output position `index` falls in the input. In float, as ONNX Runtime has it, since
/// rounding decides which neighbour is nearest.
float sourceOf(const std::string &mode, const ResizedAxis &resized, int64_t index) {
  auto position = static_cast<float>(index);
  if (mode == "asymmetric")
    return position / resized.scale;
  if (mode != "half_pixel" && mode != "pytorch_half_pixel" && mode != "align_corners")
    throw Error("coordinate transformation ", quote(mode), " is not supported");
  if (resized.to == 1 && mode != "half_pixel")
    return 0;
  if (mode == "align_corners")
    return position * static_cast<float>(resized.from - 1) / static_cast<float>(resized.to - 1);
  return (position + 0.5F) / resized.scale - 0.5F;
}

float nearestTo(const std::string &rounding, float source) {
  if (rounding == "floor" || rounding == "round_prefer_ceil")
    return std::floor(rounding == "floor" ? source : source + 0.5F);
  if (rounding == "ceil" || rounding == "round_prefer_floor")
    return std::ceil(rounding == "ceil" ? source : source - 0.5F);
  throw Error("nearest_mode ", quote(rounding), " is unknown");
}

Value resizeAxis(Node &node, Value x, const ResizedAxis &resized, bool interpolates) {
  nn::Builder &b = node.b;
  std::string mode = node.text("coordinate_transformation_mode", "half_pixel");
  std::string rounding = interpolates ? "floor" : node.text("nearest_mode", "round_prefer_floor");
  Shape below, above;
  SmallVector<float> fractions;
  for (int64_t index = 0; index < resized.to; ++index) {
    float source =
        std::clamp(sourceOf(mode, resized, index), 0.0F, static_cast<float>(resized.from - 1));
    below.push_back(static_cast<int64_t>(nearestTo(rounding, source)));
    above.push_back(std::min(below.back() + 1, resized.from - 1));
    fractions.push_back(source - std::floor(source));
  }
  Value low = b.gather(x, b.integers(below), resized.axis);
  if (!interpolates)
    return low;
  Shape along(nn::rankOf(x), 1);
  along[resized.axis] = resized.to;
  Value rise = b.sub(b.gather(x, b.integers(above), resized.axis), low);
  auto type = RankedTensorType::get(along, b.builder.getF32Type());
  return b.add(low, b.mul(rise, b.constant(DenseElementsAttr::get(type, ArrayRef(fractions)))));
}

SmallVector<ResizedAxis> resizedAxes(Node &node) {
  constexpr float kLongestAxis = 1 << 24;
  Value x = node.input(0);
  Shape axes =
      resolveAxes(node.integers("axes").value_or(nn::axisRange(0, nn::rankOf(x))), nn::rankOf(x));
  bool bySize = node.hasInput(3) && nn::sizeOf(node.input(3)) > 0;
  Shape sizes = bySize ? node.knownIntegers(3) : Shape();
  SmallVector<float> scales = bySize ? SmallVector<float>() : node.knownReals(2);
  if (sizes.size() + scales.size() != axes.size())
    throw Error("it needs one scale or size for each axis");

  SmallVector<ResizedAxis> resized;
  for (auto [i, axis] : llvm::enumerate(axes)) {
    auto from = static_cast<float>(shapeOf(x)[axis]);
    float to = bySize ? static_cast<float>(sizes[i]) : std::floor(from * scales[i]);
    float scale = bySize ? to / from : scales[i];
    if (!(from > 0 && to > 0 && std::max(from, to) <= kLongestAxis))
      throw Error("it cannot resize an axis of ", from, " to ", to);
    if (scale != 1)
      resized.push_back({axis, shapeOf(x)[axis], static_cast<int64_t>(to), scale});
  }
  return resized;
}

Value resize(Node &node) {
  std::string mode = node.text("mode", "nearest");
  if (mode != "nearest" && mode != "linear")
    throw Error("mode ", quote(mode), " is not supported");
  if (node.integer("antialias", 0) != 0 ||
      node.text("keep_aspect_ratio_policy", "stretch") != "stretch")
    throw Error("antialiasing and keeping the aspect ratio are not supported");
  Value x = mode == "linear" ? node.floatInput(0) : node.input(0);
  for (const ResizedAxis &resized : resizedAxes(node))
    x = resizeAxis(node, x, resized, /*interpolates=*/mode == "linear");
  return x;
}

} // namespace

void addResizeHandlers(HandlerTable &table) {
  table.add("Resize", 11, resize,
            "Nearest and linear; no antialiasing, cropping or kept aspect ratio");
}

} // namespace gpipe
