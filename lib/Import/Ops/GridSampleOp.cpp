// ONNX's GridSample, as a weighted sum of lookups, one for each neighbour of a point.

#include "Import/Node.h"
#include "Import/Ops/Compositions.h"
#include "Import/Ops/ElementwiseOps.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::BinaryKind;
using nn::rankOf;
using nn::shapeOf;
using nn::UnaryKind;

/// One neighbour of each point, along one axis.
struct Tap {
  Value index, weight;
};

using Taps = SmallVector<Tap, 4>;

/// Keys' kernel with a = -0.75, for the four neighbours of a point `fraction` past the second.
SmallVector<Value> cubicWeights(nn::Builder &b, Value fraction) {
  constexpr double kA = -0.75;
  auto near = [&](Value x) {
    return b.add(b.mul(b.mul(b.add(b.mul(x, kA + 2), -(kA + 3)), x), x), 1);
  };
  auto far = [&](Value x) {
    return b.mul(b.add(b.mul(b.add(b.mul(b.add(x, -5), x), 8), x), -4), kA);
  };
  return {far(b.add(fraction, 1)), near(fraction), near(b.sub(1, fraction)),
          far(b.sub(2, fraction))};
}

/// Moves a tap that lies outside the image inside it.
Tap applyPadding(Node &node, Tap tap, int64_t size) {
  nn::Builder &b = node.b;
  std::string padding = node.text("padding_mode", "zeros");
  if (padding == "reflection")
    tap.index = reflectIndex(b, tap.index, size, node.integer("align_corners", 0) == 0);
  else if (padding == "zeros")
    tap.weight = b.keepIf(isWithin(b, tap.index, size), tap.weight);
  else if (padding != "border")
    throw Error("padding_mode ", quote(padding), " is unknown");
  Value last = b.fullLike(tap.index, static_cast<double>(size - 1));
  tap.index = b.binary(BinaryKind::Min, b.unary(UnaryKind::Relu, tap.index), last);
  return tap;
}

/// `coordinate` runs from -1 to 1 over an axis of `size`.
Taps tapsAlong(Node &node, Value coordinate, int64_t size) {
  constexpr double kFarthest = 1 << 30; // Keeps the conversion to an integer defined.
  nn::Builder &b = node.b;
  auto extent = static_cast<double>(size);
  Value shifted = b.add(coordinate, 1);
  Value position = node.integer("align_corners", 0) != 0 ? b.mul(shifted, (extent - 1) / 2)
                                                         : b.add(b.mul(shifted, extent / 2), -0.5);
  Value lowest = b.fullLike(position, -kFarthest);
  position = clamp(b, position, lowest, b.fullLike(position, kFarthest));

  // Opset 16 says "bilinear" and "bicubic".
  std::string mode = node.text("mode", "linear");
  Value base = b.unary(mode == "nearest" ? UnaryKind::Round : UnaryKind::Floor, position);
  Value fraction = b.sub(position, base);
  SmallVector<Value> weights;
  if (mode == "nearest")
    weights = {b.fullLike(base, 1)};
  else if (mode == "linear" || mode == "bilinear")
    weights = {b.sub(1, fraction), fraction};
  else if (mode == "cubic" || mode == "bicubic")
    weights = cubicWeights(b, fraction);
  else
    throw Error("mode ", quote(mode), " is unknown");

  Value index =
      b.cast(b.keepIf(b.compare(nn::Predicate::Eq, base, base), base), b.builder.getI64Type());
  Taps taps;
  int64_t offset = -((std::ssize(weights) - 1) / 2);
  for (Value weight : weights)
    taps.push_back(applyPadding(node, {b.add(index, static_cast<double>(offset++)), weight}, size));
  return taps;
}

/// Interpolates along the `remaining` axes, at `coordinates` on those before them.
Value interpolate(nn::Builder &b, Value image, ArrayRef<Taps> remaining,
                  const SmallVector<Value> &coordinates) {
  if (remaining.empty())
    return gatherPoints(b, image, coordinates);
  Value total;
  for (auto [index, weight] : remaining.front()) {
    SmallVector<Value> longer = coordinates;
    longer.push_back(index);
    Value neighbour = interpolate(b, image, remaining.drop_front(), longer);
    Value term = b.mul(neighbour, insertAxis(b, weight, rankOf(weight)));
    total = total ? b.add(total, term) : term;
  }
  return total;
}

Value gridSample(Node &node) {
  nn::Builder &b = node.b;
  Value image = node.floatInput(0), grid = node.floatInput(1);
  int64_t axes = rankOf(image) - 2;
  if (axes < 1 || axes > 3)
    throw Error("it needs 1 to 3 spatial axes");
  if (rankOf(grid) != rankOf(image) || shapeOf(grid).back() != axes ||
      shapeOf(grid).front() != shapeOf(image).front())
    throw Error("a grid of shape ", formatShape(shapeOf(grid)), " does not fit an image of shape ",
                formatShape(shapeOf(image)));
  SmallVector<Taps, 3> taps;
  for (int64_t axis = 0; axis < axes; ++axis) {
    // The grid lists the innermost axis first.
    Value coordinate = dropAxis(b, b.slice(grid, axes + 1, axes - 1 - axis, 1), axes + 1);
    taps.push_back(tapsAlong(node, coordinate, shapeOf(image)[axis + 2]));
  }
  Value samples = b.positions(shapeOf(grid).drop_back(), 0, b.builder.getI64Type());
  return channelsFirst(b, interpolate(b, channelsLast(b, image), taps, {samples}));
}

} // namespace

void addGridSampleHandlers(HandlerTable &table) {
  table.add("GridSample", 16, gridSample, "Floats only; 1 to 3 spatial axes");
}

} // namespace gpipe
