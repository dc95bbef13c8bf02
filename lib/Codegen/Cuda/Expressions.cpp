#include "Codegen/Cuda/Expressions.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/FormatVariadic.h"

#include <charconv>

using namespace mlir;

namespace gpipe {
namespace {

/// {0} to {2} are the operands, and {3} is the result's type. Integer arithmetic goes through
/// unsigned types, since the IR's integers wrap and C++'s signed ones need not.
const char *patternOf(Operation *op, bool quick) {
  if (auto quotient = dyn_cast<arith::DivFOp>(op);
      quotient && quotient.getFastmath() == arith::FastMathFlags::afn)
    return "__fdividef({0}, {1})";
  return llvm::StringSwitch<const char *>(op->getName().getStringRef())
      .Case("arith.addf", "{0} + {1}")
      .Case("arith.subf", "{0} - {1}")
      .Case("arith.mulf", "{0} * {1}")
      .Cases("arith.divf", "arith.divsi", "{0} / {1}")
      .Case("math.fma", "fmaf({0}, {1}, {2})")
      .Case("arith.negf", "-({0})")
      .Case("arith.addi", "{3}(u{3}({0}) + u{3}({1}))")
      .Case("arith.subi", "{3}(u{3}({0}) - u{3}({1}))")
      .Case("arith.muli", "{3}(u{3}({0}) * u{3}({1}))")
      .Case("math.absi", "{0} < 0 ? {3}(0 - u{3}({0})) : {0}")
      .Case("arith.shrui", "{3}(u{3}({0}) >> {1})")
      .Case("arith.andi", "{0} & {1}")
      .Case("arith.ori", "{0} | {1}")
      .Case("arith.xori", "{0} ^ {1}")
      .Cases("arith.maximumf", "arith.maxsi", "maximum({0}, {1})")
      .Cases("arith.minimumf", "arith.minsi", "minimum({0}, {1})")
      .Case("arith.select", "{0} ? {1} : {2}")
      .Cases("arith.fptosi", "arith.sitofp", "arith.extsi", "arith.trunci", "{3}({0})")
      .Case("math.absf", "fabsf({0})")
      .Case("math.exp", quick ? "__expf({0})" : "expf({0})")
      .Case("math.log", "logf({0})")
      .Case("math.sqrt", "sqrtf({0})")
      .Case("math.tanh", quick ? "quickTanh({0})" : "tanhf({0})")
      .Case("math.erf", quick ? "quickErf({0})" : "erff({0})")
      .Case("math.sin", "sinf({0})")
      .Case("math.cos", "cosf({0})")
      .Case("math.floor", "floorf({0})")
      .Case("math.ceil", "ceilf({0})")
      .Case("math.roundeven", "rintf({0})")
      .Case("arith.remf", "fmodf({0}, {1})")
      .Case("math.powf", "powf({0}, {1})")
      .Default(nullptr);
}

/// By the predicate's name in the IR. C++'s float comparisons are ordered, all but `!=`.
const char *operatorOf(StringRef predicate, bool onFloats) {
  if (predicate == (onFloats ? "une" : "ne"))
    return "!=";
  if (onFloats && !predicate.starts_with("o"))
    return nullptr;
  return llvm::StringSwitch<const char *>(predicate.take_back(2))
      .Case("eq", "==")
      .Case("lt", "<")
      .Case("le", "<=")
      .Case("gt", ">")
      .Case("ge", ">=")
      .Default(nullptr);
}

std::optional<std::string> spellComparison(StringRef predicate, Type type,
                                           ArrayRef<std::string> x) {
  const char *symbol = operatorOf(predicate, isa<FloatType>(type));
  if (!symbol)
    return std::nullopt;
  if (predicate.starts_with("u") && !isa<FloatType>(type) && !type.isInteger(1))
    return llvm::formatv("u{0}({1}) {2} u{0}({3})", cudaType(type), x[0], symbol, x[1]).str();
  return llvm::formatv("{0} {1} {2}", x[0], symbol, x[1]).str();
}

std::string floatLiteral(float value) {
  if (std::isnan(value))
    return "NAN";
  if (std::isinf(value))
    return value < 0 ? "-INFINITY" : "INFINITY";
  std::array<char, 32> digits{};
  std::string text(digits.data(),
                   std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  return text + (text.find_first_of(".e") == std::string::npos ? ".0f" : "f");
}

} // namespace

StringRef cudaType(Type scalar) {
  if (scalar.isBF16())
    return "__nv_bfloat16";
  if (isa<FloatType>(scalar))
    return scalar.isF16() ? "__half" : "float";
  if (scalar.isInteger(1))
    return "bool";
  if (scalar.isInteger(8))
    return scalar.isSignedInteger() ? "int8_t" : "uint8_t";
  return scalar.isInteger(32) ? "int32_t" : "int64_t";
}

std::string cudaLiteral(TypedAttr constant) {
  if (auto real = dyn_cast<FloatAttr>(constant))
    return floatLiteral(real.getValue().convertToFloat());
  APInt value = cast<IntegerAttr>(constant).getValue();
  if (value.getBitWidth() == 1)
    return value.isZero() ? "false" : "true";
  if (value.isMinSignedValue()) // Its magnitude is too large for a literal.
    return llvm::formatv("INT{0}_MIN", value.getBitWidth());
  std::string digits = std::to_string(value.getSExtValue());
  return value.getBitWidth() == 64 ? "int64_t(" + digits + ")" : digits;
}

std::optional<std::string> cudaExpression(Operation *op, ArrayRef<std::string> operands,
                                          bool quick) {
  if (auto compare = dyn_cast<arith::CmpFOp>(op))
    return spellComparison(stringifyEnum(compare.getPredicate()), compare.getLhs().getType(),
                           operands);
  if (auto compare = dyn_cast<arith::CmpIOp>(op))
    return spellComparison(stringifyEnum(compare.getPredicate()), compare.getLhs().getType(),
                           operands);
  const char *pattern = patternOf(op, quick);
  if (!pattern)
    return std::nullopt;
  SmallVector<std::string, 3> x(operands);
  x.resize(3);
  return llvm::formatv(/*Validate=*/false, pattern, x[0], x[1], x[2],
                       cudaType(op->getResult(0).getType()))
      .str();
}

} // namespace gpipe
