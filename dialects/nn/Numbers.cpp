#include "nn/Numbers.h"

#include <cmath>
#include <limits>

using namespace mlir;

namespace gpipe::nn {

static Number toNumber(const APInt &value) {
  return {.integer = value.getBitWidth() == 1 ? int64_t{value.isOne()} : value.getSExtValue()};
}

SmallVector<Number> toNumbers(DenseElementsAttr constant) {
  int64_t count = constant.isSplat() ? 1 : constant.getNumElements();
  SmallVector<Number> numbers;
  numbers.reserve(count);
  if (isa<FloatType>(constant.getElementType())) {
    auto values = constant.value_begin<float>();
    for (int64_t i = 0; i < count; ++i)
      numbers.push_back({.real = values[i]});
  } else {
    auto values = constant.value_begin<APInt>();
    for (int64_t i = 0; i < count; ++i)
      numbers.push_back(toNumber(values[i]));
  }
  return numbers;
}

DenseElementsAttr toAttribute(RankedTensorType type, ArrayRef<Number> numbers) {
  if (type.getNumElements() == 0)
    numbers = {};
  if (isa<FloatType>(type.getElementType())) {
    auto values = llvm::map_to_vector(numbers, [](Number x) { return x.real; });
    return DenseElementsAttr::get(type, ArrayRef<float>(values));
  }
  auto values = llvm::map_to_vector(numbers, [&](Number x) {
    return APInt(64, x.integer, /*isSigned=*/true).trunc(type.getElementTypeBitWidth());
  });
  return DenseElementsAttr::get(type, values);
}

// The unused half of a Number is never read, so each rule computes both halves.

static int64_t wrap(uint64_t value) { return static_cast<int64_t>(value); }
static int64_t negate(int64_t value) { return wrap(0 - static_cast<uint64_t>(value)); }

Number evaluate(UnaryKind kind, Number x) {
  switch (kind) {
  case UnaryKind::Copy:
    return x;
  case UnaryKind::Neg:
    return {negate(x.integer), -x.real};
  case UnaryKind::Abs:
    return {x.integer < 0 ? negate(x.integer) : x.integer, std::fabs(x.real)};
  case UnaryKind::Relu:
    return {std::max<int64_t>(x.integer, 0), x.real < 0 ? 0 : x.real};
  case UnaryKind::Exp:
    return {.real = std::exp(x.real)};
  case UnaryKind::Log:
    return {.real = std::log(x.real)};
  case UnaryKind::Sqrt:
    return {.real = std::sqrt(x.real)};
  case UnaryKind::Tanh:
    return {.real = std::tanh(x.real)};
  case UnaryKind::Erf:
    return {.real = std::erf(x.real)};
  case UnaryKind::Sigmoid:
    return {.real = 1 / (1 + std::exp(-x.real))};
  case UnaryKind::Sin:
    return {.real = std::sin(x.real)};
  case UnaryKind::Cos:
    return {.real = std::cos(x.real)};
  case UnaryKind::Floor:
    return {.real = std::floor(x.real)};
  case UnaryKind::Ceil:
    return {.real = std::ceil(x.real)};
  case UnaryKind::Round:
    return {.real = std::nearbyint(x.real)};
  }
  llvm_unreachable("unknown unary kind");
}

static int64_t divide(int64_t x, int64_t y) {
  if (y == 0)
    return 0;
  return y == -1 ? negate(x) : x / y;
}

Number evaluate(BinaryKind kind, Number x, Number y) {
  auto a = static_cast<uint64_t>(x.integer), b = static_cast<uint64_t>(y.integer);
  bool unordered = std::isunordered(x.real, y.real);
  switch (kind) {
  case BinaryKind::Add:
    return {wrap(a + b), x.real + y.real};
  case BinaryKind::Sub:
    return {wrap(a - b), x.real - y.real};
  case BinaryKind::Mul:
    return {wrap(a * b), x.real * y.real};
  case BinaryKind::Div:
    return {divide(x.integer, y.integer), x.real / y.real};
  case BinaryKind::Pow:
    return {.real = std::pow(x.real, y.real)};
  case BinaryKind::Rem:
    return {.real = std::fmod(x.real, y.real)};
  case BinaryKind::Max:
    return {std::max(x.integer, y.integer), unordered ? NAN : std::max(x.real, y.real)};
  case BinaryKind::Min:
    return {std::min(x.integer, y.integer), unordered ? NAN : std::min(x.real, y.real)};
  case BinaryKind::And:
    return {wrap(a & b)};
  case BinaryKind::Or:
    return {wrap(a | b)};
  case BinaryKind::Xor:
    return {wrap(a ^ b)};
  }
  llvm_unreachable("unknown binary kind");
}

bool evaluate(Predicate predicate, Number x, Number y) {
  // Constants hold zero in their unused half, so the halves can be compared in turn.
  std::partial_ordering order = x.integer <=> y.integer;
  if (order == 0)
    order = x.real <=> y.real;
  switch (predicate) {
  case Predicate::Eq:
    return order == 0;
  case Predicate::Ne:
    return order != 0;
  case Predicate::Lt:
    return order < 0;
  case Predicate::Le:
    return order <= 0;
  case Predicate::Gt:
    return order > 0;
  case Predicate::Ge:
    return order >= 0;
  }
  llvm_unreachable("unknown predicate");
}

Number convert(Number x, Type from, Type to) {
  if (to.isInteger(1))
    return {x.integer != 0 || x.real != 0};
  if (isa<FloatType>(to))
    return isa<FloatType>(from) ? x : Number{.real = static_cast<float>(x.integer)};
  if (!isa<FloatType>(from))
    return x;
  bool fits = std::fabs(x.real) < 0x1p63F;
  return {fits ? static_cast<int64_t>(x.real) : std::numeric_limits<int64_t>::min()};
}

BinaryKind combinerOf(Reduction kind) {
  if (kind == Reduction::Sum)
    return BinaryKind::Add;
  return kind == Reduction::Max ? BinaryKind::Max : BinaryKind::Min;
}

Number identityOf(Reduction kind, Type element) {
  if (kind == Reduction::Sum)
    return {};
  if (isa<FloatType>(element))
    return {.real = kind == Reduction::Max ? -INFINITY : INFINITY};
  unsigned width = element.getIntOrFloatBitWidth();
  return {kind == Reduction::Max ? llvm::minIntN(width) : llvm::maxIntN(width)};
}

std::optional<double> uniformValue(Attribute constant) {
  auto dense = dyn_cast_if_present<DenseElementsAttr>(constant);
  if (!dense || !dense.isSplat())
    return std::nullopt;
  Number number = toNumbers(dense).front();
  return isa<FloatType>(dense.getElementType()) ? number.real : static_cast<double>(number.integer);
}

std::optional<double> uniformValue(Value tensor) {
  auto constant = tensor.getDefiningOp<ConstantOp>();
  return constant ? uniformValue(constant.getValue()) : std::nullopt;
}

} // namespace gpipe::nn
