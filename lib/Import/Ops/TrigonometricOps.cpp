// The trigonometric and hyperbolic functions that `nn` lacks. Each keeps its relative accuracy near
// zero. A branch that is not taken gets a harmless argument, so that its gradient stays finite.

#include "Import/Node.h"

#include <numbers>

using namespace mlir;

namespace gpipe {
namespace {

using nn::Predicate;
using nn::UnaryKind;
using std::numbers::pi;
using std::numbers::sqrt2;

/// x + ratio x^3 / 3 + ratio^2 x^5 / 5 + ...: atanh for a ratio of 1, and atan for -1. It is
/// accurate to float32 up to tan(pi / 8).
Value inverseTangentSeries(nn::Builder &b, Value x, double ratio) {
  constexpr int kLastPower = 17;
  Value square = b.mul(b.mul(x, x), ratio), total = b.fullLike(x, 1.0 / kLastPower);
  for (int power = kLastPower - 2; power > 0; power -= 2)
    total = b.add(b.mul(total, square), 1.0 / power);
  return b.mul(total, x);
}

Value choose(nn::Builder &b, Value condition, double onTrue, Value onFalse) {
  return b.select(condition, b.fullLike(onFalse, onTrue), onFalse);
}

/// -1 or 1. Unlike `abs`, a product with it has a slope at zero.
Value signOf(nn::Builder &b, Value x) {
  Value negative = b.compare(Predicate::Lt, x, 0);
  return choose(b, negative, -1, b.fullLike(x, 1));
}

/// Where a logarithm would lose digits to cancellation.
Value isNearZero(nn::Builder &b, Value x) {
  return b.compare(Predicate::Lt, b.unary(UnaryKind::Abs, x), sqrt2 - 1);
}

Value tangent(nn::Builder &b, Value x) {
  Value sine = b.unary(UnaryKind::Sin, x);
  return b.div(sine, b.unary(UnaryKind::Cos, x));
}

/// Turns the point (1, |x|) back by an eighth or a quarter of a circle, into the series' range.
Value arcTangent(nn::Builder &b, Value x) {
  Value sign = signOf(b, x), size = b.mul(x, sign);
  Value steep = b.compare(Predicate::Gt, size, sqrt2 + 1), flat = isNearZero(b, x);
  Value rise = choose(b, steep, -1, b.select(flat, size, b.add(size, -1)));
  Value run = b.select(steep, size, choose(b, flat, 1, b.add(size, 1)));
  Value turned = choose(b, steep, pi / 2, choose(b, flat, 0, b.fullLike(x, pi / 4)));
  return b.mul(b.add(inverseTangentSeries(b, b.div(rise, run), -1), turned), sign);
}

Value arcSine(nn::Builder &b, Value x) {
  Value below = b.sub(1, x);
  Value cosine = b.unary(UnaryKind::Sqrt, b.mul(below, b.add(x, 1)));
  return b.mul(arcTangent(b, b.div(x, b.add(cosine, 1))), 2);
}

Value arcCosine(nn::Builder &b, Value x) {
  Value below = b.sub(1, x);
  return b.mul(arcTangent(b, b.unary(UnaryKind::Sqrt, b.div(below, b.add(x, 1)))), 2);
}

Value hyperbolicCosine(nn::Builder &b, Value x) {
  // The exponential of x itself would overflow before the result does.
  Value root = b.unary(UnaryKind::Exp, b.mul(b.unary(UnaryKind::Abs, x), 0.5));
  Value half = b.mul(b.mul(root, 0.5), root);
  return b.add(half, b.div(0.25, half));
}

Value hyperbolicSine(nn::Builder &b, Value x) {
  Value cosine = hyperbolicCosine(b, x);
  return b.mul(cosine, b.unary(UnaryKind::Tanh, x));
}

Value areaTangent(nn::Builder &b, Value x) {
  Value small = isNearZero(b, x), above = b.add(x, 1);
  Value far = b.mul(b.unary(UnaryKind::Log, b.div(above, b.sub(1, x))), 0.5);
  return b.select(small, inverseTangentSeries(b, x, 1), far);
}

Value areaSine(nn::Builder &b, Value x) {
  auto hypotenuse = [&](Value side) {
    return b.unary(UnaryKind::Sqrt, b.add(b.mul(side, side), 1));
  };
  Value small = isNearZero(b, x), little = b.keepIf(small, x);
  Value near = inverseTangentSeries(b, b.div(little, hypotenuse(little)), 1);
  // log(x + sqrt(x^2 + 1)), without the square that overflows.
  Value size = choose(b, small, 1, b.unary(UnaryKind::Abs, x));
  Value excess = b.unary(UnaryKind::Log, b.add(hypotenuse(b.div(1, size)), 1));
  Value far = b.add(b.unary(UnaryKind::Log, size), excess);
  return b.select(small, near, b.mul(far, signOf(b, x)));
}

Value areaCosine(nn::Builder &b, Value x) {
  return b.mul(areaSine(b, b.unary(UnaryKind::Sqrt, b.mul(b.add(x, -1), 0.5))), 2);
}

} // namespace

void addTrigonometricHandlers(HandlerTable &table) {
  using Function = Value (*)(nn::Builder &, Value);
  for (auto [op, since, function] :
       std::initializer_list<std::tuple<const char *, int, Function>>{{"Tan", 7, tangent},
                                                                      {"Atan", 7, arcTangent},
                                                                      {"Asin", 7, arcSine},
                                                                      {"Acos", 7, arcCosine},
                                                                      {"Sinh", 9, hyperbolicSine},
                                                                      {"Cosh", 9, hyperbolicCosine},
                                                                      {"Atanh", 9, areaTangent},
                                                                      {"Asinh", 9, areaSine},
                                                                      {"Acosh", 9, areaCosine}})
    table.add(op, since, [function](Node &n) { return function(n.b, n.floatInput(0)); });
}

} // namespace gpipe
