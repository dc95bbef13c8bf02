// ONNX's random ops. Their `seed` is ignored, since no two implementations draw alike from one.

#include "Import/Node.h"
#include "Import/Ops/Compositions.h"

#include <numbers>

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

Value noiseLike(nn::Builder &b, Value like) {
  like = b.cast(like, b.builder.getF32Type());
  return sizeOf(like) == 0 ? like : b.create<NoiseOp>(like, IntegerAttr()).getResult();
}

Value zerosOfShape(Node &node) {
  std::optional<Shape> shape = node.integers("shape");
  if (!shape)
    throw Error("it needs a shape");
  return node.b.full(checkedShape(*shape), node.b.builder.getF32Type(), 0);
}

Value uniformLike(Node &node, Value like) {
  float low = node.real("low", 0);
  return node.b.add(node.b.mul(noiseLike(node.b, like), node.real("high", 1) - low), low);
}

/// By Box and Muller's method.
Value normalLike(Node &node, Value like) {
  nn::Builder &b = node.b;
  Value squares = b.mul(b.unary(UnaryKind::Log, b.sub(1, noiseLike(b, like))), -2);
  Value radius = b.unary(UnaryKind::Sqrt, squares);
  Value cosine = b.unary(UnaryKind::Cos, b.mul(noiseLike(b, like), 2 * std::numbers::pi));
  return b.add(b.mul(b.mul(radius, cosine), node.real("scale", 1)), node.real("mean", 0));
}

Value bernoulli(Node &node) {
  Value chances = node.floatInput(0);
  return node.b.cast(node.b.compare(Predicate::Lt, noiseLike(node.b, chances), chances),
                     node.has("dtype") ? node.elementType("dtype") : elementOf(chances));
}

/// Each class draws an exponential time, at the rate of its chance, and the earliest wins.
Value multinomial(Node &node) {
  nn::Builder &b = node.b;
  Value logits = node.floatInput(0);
  int64_t count = node.integer("sample_size", 1);
  if (rankOf(logits) != 2 || shapeOf(logits).back() == 0 || count < 1)
    throw Error("it needs a matrix with some classes, and a positive sample_size");
  logits = b.broadcast(insertAxis(b, logits, 1),
                       checkedShape({shapeOf(logits)[0], count, shapeOf(logits)[1]}));
  // Half a step keeps a time away from zero.
  Value times =
      b.unary(UnaryKind::Neg,
              b.unary(UnaryKind::Log, b.add(b.mul(noiseLike(b, logits), 1 - 0x1p-24), 0x1p-25)));
  Value winners =
      positionOfExtreme(b, Reduction::Max, b.sub(logits, b.unary(UnaryKind::Log, times)), 2);
  return b.cast(dropAxis(b, winners, 2),
                node.has("dtype") ? node.elementType("dtype") : b.builder.getI32Type());
}

} // namespace

void addRandomHandlers(HandlerTable &table) {
  table.add("RandomUniform", 7, [](Node &n) { return uniformLike(n, zerosOfShape(n)); });
  table.add("RandomUniformLike", 7, [](Node &n) { return uniformLike(n, n.input(0)); });
  table.add("RandomNormal", 7, [](Node &n) { return normalLike(n, zerosOfShape(n)); });
  table.add("RandomNormalLike", 7, [](Node &n) { return normalLike(n, n.input(0)); });
  table.add("Bernoulli", 15, bernoulli);
  table.add("Multinomial", 7, multinomial);
}

} // namespace gpipe
