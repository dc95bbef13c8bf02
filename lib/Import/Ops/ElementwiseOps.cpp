// ONNX ops that treat each element alone: arithmetic, logic and activations.

#include "Import/Ops/ElementwiseOps.h"

#include "Import/Node.h"
#include "nn/Numbers.h"

#include <numbers>

using namespace mlir;

namespace gpipe {

using nn::BinaryKind;
using nn::Predicate;
using nn::UnaryKind;

Value clamp(nn::Builder &b, Value x, Value low, Value high) {
  if (low)
    x = b.select(b.compare(Predicate::Lt, x, low), low, x);
  return high ? b.select(b.compare(Predicate::Gt, x, high), high, x) : x;
}

Value hardSigmoid(nn::Builder &b, Value x, double slope, double offset) {
  return clamp(b, b.add(b.mul(x, slope), offset), b.fullLike(x, 0), b.fullLike(x, 1));
}

Value softplus(nn::Builder &b, Value x) {
  // Beyond this, the result rounds to x, and the exponential would go on to overflow.
  constexpr double kLinearFrom = 20;
  Value bounded = clamp(b, x, {}, b.fullLike(x, kLinearFrom));
  Value curved = b.unary(UnaryKind::Log, b.add(b.unary(UnaryKind::Exp, bounded), 1));
  return b.select(b.compare(Predicate::Gt, x, kLinearFrom), x, curved);
}

Value elu(nn::Builder &b, Value x, double alpha) {
  Value curved = b.add(b.unary(UnaryKind::Exp, clamp(b, x, {}, b.fullLike(x, 0))), -1);
  Value scaled = b.mul(curved, alpha);
  return b.select(b.compare(Predicate::Gt, x, 0), x, scaled);
}

Value leakyRelu(nn::Builder &b, Value x, Value slope) {
  Value leaked = b.mul(x, slope);
  return b.select(b.compare(Predicate::Gt, x, 0), x, leaked);
}

namespace {

Value gelu(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.floatInput(0), step;
  std::string approximation = node.text("approximate", "none");
  if (approximation == "tanh") {
    Value cubic = b.add(x, b.mul(b.mul(b.mul(x, x), x), 0.044715));
    step = b.unary(UnaryKind::Tanh, b.mul(cubic, std::numbers::sqrt2 * std::numbers::inv_sqrtpi));
  } else if (approximation == "none") {
    step = b.unary(UnaryKind::Erf, b.mul(x, 1 / std::numbers::sqrt2));
  } else {
    throw Error("approximation ", quote(approximation), " is unknown");
  }
  Value gate = b.add(step, 1);
  return b.mul(b.mul(x, 0.5), gate);
}

/// Squares and multiplies. Any exponent beyond 63 overflows, unless the base is -1, 0 or 1.
Value integerPower(nn::Builder &b, Value base, Value exponent) {
  constexpr int kLargest = 63;
  auto bitOf = [&](Value x, int bit) { return b.binary(BinaryKind::And, x, b.fullLike(x, bit)); };
  Value size = b.unary(UnaryKind::Abs, exponent);
  size = b.binary(BinaryKind::Min, size, b.add(bitOf(size, 1), kLargest - 1));
  Value result = b.fullLike(base, 1);
  for (int bit = 1; bit < kLargest; bit *= 2) {
    Value isSet = b.compare(Predicate::Ne, bitOf(size, bit), 0);
    result = b.select(isSet, b.mul(result, base), result);
    base = b.mul(base, base);
  }
  Value inverse = b.div(1, result);
  return b.select(b.compare(Predicate::Lt, exponent, 0), inverse, result);
}

Value power(Node &node) {
  constexpr int kMostMultiplications = 8;
  nn::Builder &b = node.b;
  Value base = node.input(0), exponent = node.input(1);
  base = b.broadcast(base, commonShape(nn::shapeOf(base), nn::shapeOf(exponent)));
  double known = nn::uniformValue(exponent).value_or(0);
  if (known >= 1 && known <= kMostMultiplications && known == std::floor(known)) {
    Value result = base;
    for (int factors = 1; factors < known; ++factors)
      result = b.mul(result, base);
    return result;
  }
  if (nn::isFloat(base) && std::abs(known) == 0.5)
    return known > 0 ? b.unary(UnaryKind::Sqrt, base) : b.div(1, b.unary(UnaryKind::Sqrt, base));
  if (!nn::isFloat(base) && !nn::isFloat(exponent))
    return integerPower(b, base, exponent);
  Type real = b.builder.getF32Type();
  Value realBase = b.cast(base, real);
  Value result = b.binary(BinaryKind::Pow, realBase, b.cast(exponent, real));
  return b.cast(result, nn::elementOf(base));
}

Value modulo(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.input(0), y = node.input(1);
  Value remainder =
      nn::isFloat(x) ? b.binary(BinaryKind::Rem, x, y) : b.sub(x, b.mul(b.div(x, y), y));
  if (node.integer("fmod", 0) != 0)
    return remainder;
  // Without `fmod`, the result takes the divisor's sign.
  Value negative = b.compare(Predicate::Lt, remainder, 0);
  Value signsDiffer = b.binary(BinaryKind::Xor, negative, b.compare(Predicate::Lt, y, 0));
  Value wraps = b.binary(BinaryKind::And, signsDiffer, b.compare(Predicate::Ne, remainder, 0));
  return b.select(wraps, b.add(remainder, y), remainder);
}

Value combineAll(Node &node, BinaryKind kind) {
  SmallVector<Value> inputs = node.allInputs();
  Value result = inputs.front();
  for (Value input : ArrayRef(inputs).drop_front())
    result = node.b.binary(kind, result, input);
  return result;
}

void addArithmetic(HandlerTable &table) {
  for (auto [op, since, kind] : std::initializer_list<std::tuple<const char *, int, UnaryKind>>{
           {"Neg", 7, UnaryKind::Neg},
           {"Abs", 7, UnaryKind::Abs},
           {"Relu", 7, UnaryKind::Relu},
           {"Exp", 7, UnaryKind::Exp},
           {"Log", 7, UnaryKind::Log},
           {"Sqrt", 7, UnaryKind::Sqrt},
           {"Tanh", 7, UnaryKind::Tanh},
           {"Erf", 9, UnaryKind::Erf},
           {"Sigmoid", 7, UnaryKind::Sigmoid},
           {"Sin", 7, UnaryKind::Sin},
           {"Cos", 7, UnaryKind::Cos},
           {"Floor", 7, UnaryKind::Floor},
           {"Ceil", 7, UnaryKind::Ceil},
           {"Round", 11, UnaryKind::Round}})
    table.add(op, since, [kind](Node &n) { return n.b.unary(kind, n.input(0)); });

  for (auto [op, kind] :
       std::initializer_list<std::pair<const char *, BinaryKind>>{{"Add", BinaryKind::Add},
                                                                  {"Sub", BinaryKind::Sub},
                                                                  {"Mul", BinaryKind::Mul},
                                                                  {"Div", BinaryKind::Div},
                                                                  {"And", BinaryKind::And},
                                                                  {"Or", BinaryKind::Or},
                                                                  {"Xor", BinaryKind::Xor}})
    table.add(op, 7, [kind](Node &n) { return n.b.binary(kind, n.input(0), n.input(1)); });

  table.add("Sum", 7, [](Node &n) { return combineAll(n, BinaryKind::Add); });
  table.add("Max", 7, [](Node &n) { return combineAll(n, BinaryKind::Max); });
  table.add("Min", 7, [](Node &n) { return combineAll(n, BinaryKind::Min); });
  table.add("Mean", 7, [](Node &n) {
    return n.b.mul(combineAll(n, BinaryKind::Add), 1.0 / static_cast<double>(n.allInputs().size()));
  });
  table.add("Pow", 7, power);
  table.add("Mod", 10, modulo);
  table.add("Reciprocal", 7, [](Node &n) { return n.b.div(1, n.floatInput(0)); });
  table.add("Sign", 9, [](Node &n) {
    Value x = n.input(0);
    Value positive = n.b.cast(n.b.compare(Predicate::Gt, x, 0), nn::elementOf(x));
    return n.b.sub(positive, n.b.cast(n.b.compare(Predicate::Lt, x, 0), nn::elementOf(x)));
  });
}

void addLogic(HandlerTable &table) {
  for (auto [op, since, predicate] :
       std::initializer_list<std::tuple<const char *, int, Predicate>>{
           {"Equal", 7, Predicate::Eq},
           {"Less", 7, Predicate::Lt},
           {"Greater", 7, Predicate::Gt},
           {"LessOrEqual", 12, Predicate::Le},
           {"GreaterOrEqual", 12, Predicate::Ge}})
    table.add(op, since,
              [predicate](Node &n) { return n.b.compare(predicate, n.input(0), n.input(1)); });

  table.add("Not", 7, [](Node &n) { return n.b.compare(Predicate::Eq, n.input(0), 0); });
  table.add("IsNaN", 9, [](Node &n) { return n.b.compare(Predicate::Ne, n.input(0), n.input(0)); });
  table.add("IsInf", 10, [](Node &n) {
    auto detect = [&](const char *attribute, double infinity) {
      // Nothing equals NaN.
      return n.b.compare(Predicate::Eq, n.floatInput(0), n.integer(attribute, 1) ? infinity : NAN);
    };
    Value positive = detect("detect_positive", INFINITY);
    return n.b.binary(BinaryKind::Or, positive, detect("detect_negative", -INFINITY));
  });
  table.add("Where", 9, [](Node &n) { return n.b.select(n.input(0), n.input(1), n.input(2)); });
}

void addActivations(HandlerTable &table) {
  table.add("Clip", 7, [](Node &n) {
    Value x = n.floatInput(0), low = n.b.fullLike(x, n.real("min", -INFINITY));
    return clamp(n.b, x, low, n.b.fullLike(x, n.real("max", INFINITY)));
  });
  table.add("Clip", 11, [](Node &n) {
    return clamp(n.b, n.input(0), n.hasInput(1) ? n.input(1) : Value(),
                 n.hasInput(2) ? n.input(2) : Value());
  });
  table.add("LeakyRelu", 7, [](Node &n) {
    return leakyRelu(n.b, n.floatInput(0), n.b.fullLike(n.input(0), n.real("alpha", 0.01F)));
  });
  table.add("PRelu", 7, [](Node &n) { return leakyRelu(n.b, n.input(0), n.input(1)); });
  table.add("Elu", 7, [](Node &n) { return elu(n.b, n.floatInput(0), n.real("alpha", 1)); });
  table.add("Selu", 7, [](Node &n) {
    return n.b.mul(elu(n.b, n.floatInput(0), n.real("alpha", 1.6732632F)),
                   n.real("gamma", 1.050701F));
  });
  table.add("HardSigmoid", 7, [](Node &n) {
    return hardSigmoid(n.b, n.floatInput(0), n.real("alpha", 0.2F), n.real("beta", 0.5F));
  });
  table.add("HardSwish", 14, [](Node &n) {
    return n.b.mul(n.input(0), hardSigmoid(n.b, n.floatInput(0), 1.0 / 6, 0.5));
  });
  table.add("Softplus", 7, [](Node &n) { return softplus(n.b, n.floatInput(0)); });
  table.add("Mish", 18, [](Node &n) {
    return n.b.mul(n.input(0), n.b.unary(UnaryKind::Tanh, softplus(n.b, n.floatInput(0))));
  });
  table.add("Gelu", 20, gelu);
}

} // namespace

void addElementwiseHandlers(HandlerTable &table) {
  addArithmetic(table);
  addLogic(table);
  addActivations(table);
}

} // namespace gpipe
