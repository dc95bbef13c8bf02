// ONNX's Resize and Upsample, as weighted lookups along one axis after another.

#include "Import/Node.h"
#include "Import/Ops/Compositions.h"

#include <cmath>

using namespace mlir;

namespace gpipe {
namespace {

using nn::rankOf;
using nn::Shape;
using nn::shapeOf;

constexpr float kLongestAxis = 1 << 24;
constexpr int64_t kMostTaps = 1024;

struct ResizedAxis {
  int64_t axis, from, to;
  float scale;
  /// The part of the input that a crop takes, from 0 to 1.
  float start = 0, end = 1;
};

/// What the op's versions spell differently.
struct Sampling {
  std::string mode, transformation, rounding;
};

/// Where output position `index` falls in the input. In float, as ONNX Runtime has it, since
/// rounding decides which neighbour is nearest.
float sourceOf(const std::string &transformation, const ResizedAxis &resized, int64_t index) {
  auto position = static_cast<float>(index);
  auto from = static_cast<float>(resized.from), to = static_cast<float>(resized.to);
  float centre = (position + 0.5F) / resized.scale;
  if (transformation == "asymmetric")
    return position / resized.scale;
  if (transformation == "half_pixel")
    return centre - 0.5F;
  if (transformation == "half_pixel_symmetric")
    return from / 2 * (1 - to / (from * resized.scale)) + centre - 0.5F;
  if (transformation == "pytorch_half_pixel")
    return resized.to == 1 ? 0 : centre - 0.5F;
  if (transformation == "tf_half_pixel_for_nn")
    return centre;
  if (transformation == "align_corners")
    return resized.to == 1 ? 0 : position * (from - 1) / (to - 1);
  if (transformation != "tf_crop_and_resize")
    throw Error("coordinate transformation ", quote(transformation), " is unknown");
  if (resized.to == 1)
    return (resized.start + resized.end) / 2 * (from - 1);
  return resized.start * (from - 1) +
         position * (resized.end - resized.start) * (from - 1) / (to - 1);
}

float nearestTo(const std::string &rounding, float source) {
  if (rounding == "floor" || rounding == "round_prefer_ceil")
    return std::floor(rounding == "floor" ? source : source + 0.5F);
  if (rounding == "ceil" || rounding == "round_prefer_floor")
    return std::ceil(rounding == "ceil" ? source : source - 0.5F);
  throw Error("nearest_mode ", quote(rounding), " is unknown");
}

/// Keys' kernel.
double cubicWeight(double distance, double a) {
  if (distance <= 1)
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

Value interpolate(Node &node, Value x, const ResizedAxis &resized, ArrayRef<float> sources,
                  bool cubic) {
  nn::Builder &b = node.b;
  // Antialiasing widens the kernel by as much as the axis shrinks.
  double shrink = node.integer("antialias", 0) != 0 ? std::min(resized.scale, 1.0F) : 1;
  double reach = std::ceil((cubic ? 2 : 1) / shrink), a = node.real("cubic_coeff_a", -0.75F);
  if (2 * reach > kMostTaps)
    throw Error("antialiasing would blend more than ", kMostTaps, " neighbours");
  bool excludesOutside = node.integer("exclude_outside", 0) != 0;

  auto taps = static_cast<int64_t>(2 * reach);
  std::vector<Shape> indices(taps);
  std::vector<SmallVector<float>> weights(taps);
  for (float source : sources) {
    int64_t index = static_cast<int64_t>(std::floor(source)) - taps / 2;
    float total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      double distance = std::abs(static_cast<double>(++index) - source) * shrink;
      double weight = cubic ? cubicWeight(distance, a) : std::max(1 - distance, 0.0);
      indices[tap].push_back(std::clamp<int64_t>(index, 0, resized.from - 1));
      bool excluded = excludesOutside && indices[tap].back() != index;
      total += weights[tap].emplace_back(excluded ? 0 : static_cast<float>(weight));
    }
    for (SmallVector<float> &tap : weights)
      tap.back() /= total;
  }

  Value result;
  for (int64_t tap = 0; tap < taps; ++tap) {
    Value neighbours = b.gather(x, b.integers(indices[tap]), resized.axis);
    Value term = b.mul(neighbours, realsAlong(b, weights[tap], resized.axis, rankOf(x)));
    result = result ? b.add(result, term) : term;
  }
  return result;
}

Value resizeAxis(Node &node, Value x, const ResizedAxis &resized, const Sampling &sampling) {
  nn::Builder &b = node.b;
  auto last = static_cast<float>(resized.from - 1);
  bool crops = sampling.transformation == "tf_crop_and_resize";
  SmallVector<float> sources, inside;
  for (int64_t index = 0; index < resized.to; ++index) {
    float source = sourceOf(sampling.transformation, resized, index);
    bool isInside = !crops || (source >= 0 && source <= last);
    inside.push_back(isInside ? 1 : 0);
    sources.push_back(isInside ? source : 0);
  }

  if (sampling.mode == "nearest") {
    // Before opset 11 the rounding was not specified. This is ONNX Runtime's.
    std::string rounding = sampling.rounding;
    if (rounding.empty())
      rounding = resized.scale < 1 ? "ceil" : "floor";
    Shape nearest = llvm::map_to_vector(sources, [&](float source) {
      return static_cast<int64_t>(nearestTo(rounding, std::clamp(source, 0.0F, last)));
    });
    x = b.gather(x, b.integers(nearest), resized.axis);
  } else {
    x = interpolate(node, x, resized, sources, sampling.mode == "cubic");
  }
  if (!llvm::is_contained(inside, 0.0F))
    return x;
  Value kept = b.cast(realsAlong(b, inside, resized.axis, rankOf(x)), b.builder.getI1Type());
  return b.select(kept, x, b.fullLike(x, node.real("extrapolation_value", 0)));
}

Value resizeAxes(Node &node, ArrayRef<ResizedAxis> axes, const Sampling &sampling) {
  if (!llvm::is_contained({"nearest", "linear", "cubic"}, sampling.mode))
    throw Error("mode ", quote(sampling.mode), " is unknown");
  Value x = sampling.mode == "nearest" ? node.input(0) : node.floatInput(0);
  for (const ResizedAxis &resized : axes)
    if (resized.scale != 1 || resized.start != 0 || resized.end != 1)
      x = resizeAxis(node, x, resized, sampling);
  return x;
}

ResizedAxis resizedTo(Value x, int64_t axis, float to, float scale) {
  auto from = static_cast<float>(shapeOf(x)[axis]);
  if (from == 0 && (to == 0 || std::isnan(to)))
    return {axis, 0, 0, 1};
  if (!(from > 0 && to >= 0 && scale >= 0 && std::max(from, to) <= kLongestAxis))
    throw Error("it cannot resize an axis of ", from, " to ", to);
  return {axis, shapeOf(x)[axis], static_cast<int64_t>(to), scale};
}

/// A crop's `roi` does not change the lengths, though the operator's text says that it does. This
/// follows ONNX's shape inference, its reference implementation and ONNX Runtime.
SmallVector<ResizedAxis> byScales(Value x, const Shape &axes, ArrayRef<float> scales) {
  if (scales.size() != axes.size())
    throw Error("it needs one scale or size for each axis");
  SmallVector<ResizedAxis> resized;
  for (auto [axis, scale] : llvm::zip(axes, scales))
    resized.push_back(
        resizedTo(x, axis, std::floor(static_cast<float>(shapeOf(x)[axis]) * scale), scale));
  return resized;
}

SmallVector<ResizedAxis> bySizes(Value x, const Shape &axes, const Shape &sizes,
                                 const std::string &policy) {
  if (sizes.size() != axes.size())
    throw Error("it needs one scale or size for each axis");
  SmallVector<ResizedAxis> resized;
  for (auto [axis, size] : llvm::zip(axes, sizes)) {
    auto to = static_cast<float>(size);
    resized.push_back(resizedTo(x, axis, to, to / static_cast<float>(shapeOf(x)[axis])));
  }
  if (policy == "stretch")
    return resized;
  if (policy != "not_larger" && policy != "not_smaller")
    throw Error("keep_aspect_ratio_policy ", quote(policy), " is unknown");
  auto [least, most] = std::ranges::minmax(resized, {}, &ResizedAxis::scale);
  float scale = policy == "not_larger" ? least.scale : most.scale;
  for (ResizedAxis &each : resized)
    each = resizedTo(x, each.axis, std::round(static_cast<float>(each.from) * scale), scale);
  return resized;
}

/// From opset 19, ONNX's tests align corners to the length before it is rounded down, and ONNX
/// Runtime and PyTorch to the length after. Either answer would be wrong for somebody.
void refuseFractionalLengths(ArrayRef<ResizedAxis> axes) {
  for (const ResizedAxis &resized : axes)
    if (resized.to > 1 &&
        static_cast<float>(resized.from) * resized.scale - static_cast<float>(resized.to) > 1e-3F)
      throw Error("align_corners is ambiguous where a scale of ", resized.scale,
                  " gives no whole length from ", resized.from, "; give sizes instead of scales");
}

Value resize(Node &node, bool hasFractionalLengths) {
  Value x = node.input(0);
  Sampling sampling{node.text("mode", "nearest"),
                    node.text("coordinate_transformation_mode", "half_pixel"),
                    node.text("nearest_mode", "round_prefer_floor")};
  Shape axes = resolveAxes(node.integers("axes").value_or(nn::axisRange(0, rankOf(x))), rankOf(x));
  bool hasSizes = node.hasInput(3) && nn::sizeOf(node.input(3)) > 0;
  SmallVector<ResizedAxis> resized = hasSizes
                                         ? bySizes(x, axes, node.knownIntegers(3),
                                                   node.text("keep_aspect_ratio_policy", "stretch"))
                                         : byScales(x, axes, node.knownReals(2));
  if (hasFractionalLengths && !hasSizes && sampling.transformation == "align_corners")
    refuseFractionalLengths(resized);
  if (sampling.transformation == "tf_crop_and_resize") {
    SmallVector<float> region = node.knownReals(1);
    if (region.size() != 2 * axes.size())
      throw Error("roi needs a start and an end for each axis");
    for (auto [index, each] : llvm::enumerate(resized)) {
      each.start = region[index];
      each.end = region[index + axes.size()];
    }
  }
  return resizeAxes(node, resized, sampling);
}

Value upsample(Node &node, ArrayRef<float> scales) {
  Value x = node.input(0);
  return resizeAxes(node, byScales(x, nn::axisRange(0, rankOf(x)), scales),
                    {node.text("mode", "nearest"), "asymmetric", ""});
}

} // namespace

void addResizeHandlers(HandlerTable &table) {
  table.add("Upsample", 7, [](Node &n) { return upsample(n, n.reals("scales")); });
  table.add("Upsample", 9, [](Node &n) { return upsample(n, n.knownReals(1)); });
  table.add("Resize", 10, [](Node &n) { return upsample(n, n.knownReals(1)); });
  table.add("Resize", 11, [](Node &n) { return resize(n, /*hasFractionalLengths=*/false); });
  table.add(
      "Resize", 19, [](Node &n) { return resize(n, /*hasFractionalLengths=*/true); },
      "Only floats are interpolated; from opset 19, `align_corners` needs scales that give whole "
      "lengths");
}

} // namespace gpipe
