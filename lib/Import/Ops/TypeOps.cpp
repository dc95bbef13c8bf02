// ONNX ops that depend on the exact type of their elements: casts, bits and quantisation.

#include "Import/Node.h"
#include "Import/Types.h"
#include "Onnx/OnnxFile.h"

#include <cmath>

using namespace mlir;

namespace gpipe {
namespace {

using nn::BinaryKind;
using nn::Predicate;
using nn::Shape;
using nn::shapeOf;

Value castTo(Node &node, Value x, ElementType to) {
  nn::Builder &b = node.b;
  node.outputs[0].element = to;
  // A cast to 16 bits and straight back has no other purpose than to round.
  if (ElementType from = node.declaredType(0);
      node.anyInput(0).wasNarrowed && to.isFloat() && to.bytes > 2)
    return roundToHalf(b, x, from.kind == 'B');
  node.outputs[0].wasNarrowed =
      to.isFloat() && to.bytes == 2 && nn::isFloat(x) && node.declaredType(0).bytes > 2;
  return wrapTo(b, b.cast(x, toTensorType(b.builder.getContext(), {to}).getElementType()), to);
}

Value integerInput(Node &node, size_t index) {
  if (nn::isFloat(node.input(index)))
    throw Error("input ", index, " must hold integers");
  return node.input(index);
}

/// One step for each bit of the distance, since the IR has no shift.
Value bitShift(Node &node) {
  nn::Builder &b = node.b;
  std::string direction = node.text("direction", "");
  if (direction != "LEFT" && direction != "RIGHT")
    throw Error("direction ", quote(direction), " is unknown");
  Value x = integerInput(node, 0), distance = integerInput(node, 1);
  int bits = 8 * node.declaredType(0).bytes;
  for (int step = 1; step < bits; step *= 2) {
    Value factor = b.fullLike(x, std::ldexp(1, step));
    Value bit = b.binary(BinaryKind::And, distance, b.fullLike(distance, step));
    x = b.select(b.compare(Predicate::Ne, bit, 0),
                 direction == "LEFT" ? b.mul(x, factor) : b.div(x, factor), x);
  }
  return b.keepIf(b.compare(Predicate::Lt, distance, bits), x);
}

/// Input `index`, a scale or a zero point, as floats that broadcast over `x`.
Value spreadOver(Node &node, size_t index, Value x) {
  nn::Builder &b = node.b;
  Value given = b.cast(node.input(index), b.builder.getF32Type());
  int64_t block = node.integer("block_size", 0);
  if (nn::sizeOf(given) == 1)
    return b.reshape(given, {});
  int64_t axis = resolveAxis(node.integer("axis", 1), nn::rankOf(x));
  if (block == 0) {
    Shape along(nn::rankOf(x), 1);
    along[axis] = shapeOf(x)[axis];
    return b.reshape(given, along);
  }
  if (block < 0 || nn::rankOf(given) != nn::rankOf(x))
    throw Error("input ", index, " does not have a value for each block");
  block = std::min(block, shapeOf(x)[axis]);
  Shape split(shapeOf(given)), merged(split);
  split.insert(split.begin() + axis + 1, 1);
  given = b.reshape(given, split);
  split[axis + 1] = block;
  merged[axis] *= block;
  return b.slice(b.reshape(b.broadcast(given, checkedShape(split)), merged), axis, 0,
                 shapeOf(x)[axis]);
}

Value quantize(Node &node) {
  nn::Builder &b = node.b;
  ElementType to = node.hasInput(2) ? node.declaredType(2) : ElementType{'u', 1};
  if (int64_t named = node.integer("output_dtype", 0))
    to = elementTypeFromOnnx(named);
  if (to.isFloat() || to.bytes > 2)
    throw Error("it cannot quantise to ", to.name());
  Value x = b.cast(node.input(0), b.builder.getF32Type());
  Value exact = b.div(x, b.make<nn::DetachOp>(spreadOver(node, 1, x), Value()));
  Value steps = b.unary(nn::UnaryKind::Round, exact);
  if (node.hasInput(2))
    steps = b.add(steps, spreadOver(node, 2, x));
  double range = std::ldexp(1, 8 * to.bytes), lowest = to.kind == 'i' ? -range / 2 : 0;
  Value clamped = b.binary(BinaryKind::Max, steps, b.fullLike(steps, lowest));
  clamped = b.binary(BinaryKind::Min, clamped, b.fullLike(steps, lowest + range - 1));
  // As in PyTorch's fake quantisation, the gradient passes wherever nothing was clamped.
  Value proxy = b.keepIf(b.compare(Predicate::Eq, clamped, steps), exact);
  node.outputs[0].element = to;
  return b.cast(b.make<nn::DetachOp>(clamped, proxy), b.builder.getI32Type());
}

/// `steps` as floats, with the gradient of the QuantizeLinear that gave them, if one did.
Value asReals(nn::Builder &b, Value steps) {
  auto cast = nn::viewedTensor(steps).getDefiningOp<nn::CastOp>();
  auto quantised = cast ? cast.getInput().getDefiningOp<nn::DetachOp>() : nullptr;
  return quantised && quantised.getProxy() ? b.viewLike(steps, quantised)
                                           : b.cast(steps, b.builder.getF32Type());
}

Value dequantize(Node &node) {
  nn::Builder &b = node.b;
  Value x = asReals(b, integerInput(node, 0));
  int64_t named = node.integer("output_dtype", 0);
  node.outputs[0].element = named != 0 ? elementTypeFromOnnx(named) : node.declaredType(1);
  if (!node.outputs[0].element->isFloat())
    throw Error("it must give floats");
  return b.mul(node.hasInput(2) ? b.sub(x, spreadOver(node, 2, x)) : x,
               b.make<nn::DetachOp>(spreadOver(node, 1, x), Value()));
}

} // namespace

void addTypeHandlers(HandlerTable &table) {
  table.add("Cast", 7,
            [](Node &n) { return castTo(n, n.input(0), elementTypeFromOnnx(n.integer("to"))); });
  table.add("CastLike", 15, [](Node &n) { return castTo(n, n.input(0), n.declaredType(1)); });

  for (auto [op, kind] : {std::pair{"BitwiseAnd", BinaryKind::And},
                          {"BitwiseOr", BinaryKind::Or},
                          {"BitwiseXor", BinaryKind::Xor}})
    table.add(op, 18, [kind](Node &n) { return n.b.binary(kind, n.input(0), n.input(1)); });
  table.add("BitwiseNot", 18, [](Node &n) { return n.b.sub(-1, integerInput(n, 0)); });
  table.add("BitShift", 11, bitShift);

  table.add("QuantizeLinear", 10, quantize, "To integers of 8 or 16 bits");
  table.add("DequantizeLinear", 10, dequantize, "From integers. Those of 4 bits must be stored");
}

} // namespace gpipe
