#include "Routines/ScalarOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
namespace {

bool isReal(Value x) { return isa<FloatType>(getElementTypeOrSelf(x)); }

Value constantLike(ImplicitLocOpBuilder &b, Value like, int value) {
  return buildConstant(b, like.getType(), {value, static_cast<float>(value)});
}

template <typename FloatOp, typename IntegerOp>
Value byType(ImplicitLocOpBuilder &b, Value x, Value y) {
  return isReal(x) ? Value(b.create<FloatOp>(x, y)) : Value(b.create<IntegerOp>(x, y));
}

Value buildCompare(ImplicitLocOpBuilder &b, nn::Predicate predicate, Value x, Value y) {
  using F = arith::CmpFPredicate;
  using I = arith::CmpIPredicate;
  // In the order of nn::Predicate.
  constexpr std::array kFloat{F::OEQ, F::UNE, F::OLT, F::OLE, F::OGT, F::OGE};
  constexpr std::array kSigned{I::eq, I::ne, I::slt, I::sle, I::sgt, I::sge};
  constexpr std::array kBoolean{I::eq, I::ne, I::ult, I::ule, I::ugt, I::uge};
  auto index = static_cast<size_t>(predicate);
  if (isReal(x))
    return b.create<arith::CmpFOp>(kFloat[index], x, y);
  return b.create<arith::CmpIOp>(x.getType().isInteger(1) ? kBoolean[index] : kSigned[index], x, y);
}

/// The processor traps on a divisor of 0, and on one of -1 with the lowest integer.
Value divideIntegers(ImplicitLocOpBuilder &b, Value x, Value y) {
  Value magnitude = b.create<math::AbsIOp>(y), one = constantLike(b, y, 1);
  Value trivial = b.create<arith::CmpIOp>(arith::CmpIPredicate::ule, magnitude, one);
  Value quotient = b.create<arith::DivSIOp>(x, b.create<arith::SelectOp>(trivial, one, y));
  return b.create<arith::SelectOp>(trivial, b.create<arith::MulIOp>(x, y), quotient);
}

Value buildUnary(ImplicitLocOpBuilder &b, nn::UnaryKind kind, Value x) {
  using enum nn::UnaryKind;
  switch (kind) {
  case Copy:
    return x;
  case Neg:
    return isReal(x) ? Value(b.create<arith::NegFOp>(x))
                     : b.create<arith::SubIOp>(constantLike(b, x, 0), x);
  case Abs:
    return isReal(x) ? Value(b.create<math::AbsFOp>(x)) : b.create<math::AbsIOp>(x);
  case Relu: {
    Value zero = constantLike(b, x, 0);
    return b.create<arith::SelectOp>(buildCompare(b, nn::Predicate::Lt, x, zero), zero, x);
  }
  case Exp:
    return b.create<math::ExpOp>(x);
  case Log:
    return b.create<math::LogOp>(x);
  case Sqrt:
    return b.create<math::SqrtOp>(x);
  case Tanh:
    return b.create<math::TanhOp>(x);
  case Erf:
    return b.create<math::ErfOp>(x);
  case Sigmoid: {
    Value one = constantLike(b, x, 1), decay = b.create<math::ExpOp>(b.create<arith::NegFOp>(x));
    return b.create<arith::DivFOp>(one, b.create<arith::AddFOp>(one, decay));
  }
  case Sin:
    return b.create<math::SinOp>(x);
  case Cos:
    return b.create<math::CosOp>(x);
  case Floor:
    return b.create<math::FloorOp>(x);
  case Ceil:
    return b.create<math::CeilOp>(x);
  case Round:
    return b.create<math::RoundEvenOp>(x);
  }
  llvm_unreachable("unknown unary kind");
}

Value buildCast(ImplicitLocOpBuilder &b, Value x, Type to) {
  Type from = x.getType();
  if (from == to)
    return x;
  if (to.isInteger(1))
    return buildCompare(b, nn::Predicate::Ne, x, constantLike(b, x, 0));
  if (from.isInteger(1)) {
    Value one = buildConstant(b, to, {1, 1});
    return b.create<arith::SelectOp>(x, one, buildConstant(b, to, {}));
  }
  if (isReal(x))
    return b.create<arith::FPToSIOp>(to, x);
  if (isa<FloatType>(to))
    return b.create<arith::SIToFPOp>(to, x);
  if (to.getIntOrFloatBitWidth() > from.getIntOrFloatBitWidth())
    return b.create<arith::ExtSIOp>(to, x);
  return b.create<arith::TruncIOp>(to, x);
}

/// As `randomWord`.
Value buildRandom(ImplicitLocOpBuilder &b, ValueRange x, uint32_t stream) {
  auto word = [&](uint32_t bits) { return constantLike(b, x[0], static_cast<int32_t>(bits)); };
  auto addKey = [&](Value sum, Value key) -> Value {
    return b.create<arith::AddIOp>(b.create<arith::AddIOp>(sum, key), word(stream * kStreamStep));
  };
  auto mix = [&](Value bits, uint32_t shift, uint32_t factor) -> Value {
    Value high = b.create<arith::ShRUIOp>(bits, word(shift));
    Value mixed = b.create<arith::XOrIOp>(bits, high);
    return b.create<arith::MulIOp>(mixed, word(factor));
  };
  Value bits = mix(addKey(x[0], x[1]), kFirstShift, kFirstFactor);
  return mix(mix(addKey(bits, x[2]), kSecondShift, kSecondFactor), kThirdShift, kThirdFactor);
}

} // namespace

Value buildConstant(ImplicitLocOpBuilder &b, Type type, nn::Number value) {
  Type element = getElementTypeOrSelf(type);
  TypedAttr scalar = isa<FloatType>(element) ? TypedAttr(b.getFloatAttr(element, value.real))
                                             : b.getIntegerAttr(element, value.integer);
  auto vector = dyn_cast<VectorType>(type);
  return b.create<arith::ConstantOp>(vector ? DenseElementsAttr::get(vector, Attribute(scalar))
                                            : scalar);
}

Value buildBinary(ImplicitLocOpBuilder &b, nn::BinaryKind kind, Value x, Value y) {
  using enum nn::BinaryKind;
  switch (kind) {
  case Add:
    return byType<arith::AddFOp, arith::AddIOp>(b, x, y);
  case Sub:
    return byType<arith::SubFOp, arith::SubIOp>(b, x, y);
  case Mul:
    return byType<arith::MulFOp, arith::MulIOp>(b, x, y);
  case Div:
    return isReal(x) ? b.create<arith::DivFOp>(x, y) : divideIntegers(b, x, y);
  case Rem:
    return b.create<arith::RemFOp>(x, y);
  case Pow:
    return b.create<math::PowFOp>(x, y);
  case Max:
    return byType<arith::MaximumFOp, arith::MaxSIOp>(b, x, y);
  case Min:
    return byType<arith::MinimumFOp, arith::MinSIOp>(b, x, y);
  case And:
    return b.create<arith::AndIOp>(x, y);
  case Or:
    return b.create<arith::OrIOp>(x, y);
  case Xor:
    return b.create<arith::XOrIOp>(x, y);
  }
  llvm_unreachable("unknown binary kind");
}

Value buildScalarOp(ImplicitLocOpBuilder &b, Operation *elementwise, ValueRange x) {
  return TypeSwitch<Operation *, Value>(elementwise)
      .Case([&](nn::UnaryOp op) { return buildUnary(b, op.getKind(), x[0]); })
      .Case([&](nn::BinaryOp op) { return buildBinary(b, op.getKind(), x[0], x[1]); })
      .Case([&](nn::CompareOp op) { return buildCompare(b, op.getPredicate(), x[0], x[1]); })
      .Case([&](nn::SelectOp) { return b.create<arith::SelectOp>(x[0], x[1], x[2]); })
      .Case([&](nn::RandomOp op) { return buildRandom(b, x, op.getStream()); })
      .Case([&](nn::CastOp op) { return buildCast(b, x[0], nn::elementOf(op)); });
}

} // namespace gpipe
