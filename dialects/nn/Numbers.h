// Arithmetic on the elements of constants, with the results that kernels give.

#pragma once

#include "nn/NN.h"

namespace gpipe::nn {

/// One element of any type. A float is in `real`; an integer or boolean is in `integer`.
struct Number {
  int64_t integer = 0;
  float real = 0;
};

/// The elements of `constant` in row-major order. A splat gives only one.
llvm::SmallVector<Number> toNumbers(mlir::DenseElementsAttr constant);

/// The inverse of `toNumbers`. Integers wrap to the width of the type.
mlir::DenseElementsAttr toAttribute(mlir::RankedTensorType type, llvm::ArrayRef<Number> numbers);

Number evaluate(UnaryKind kind, Number x);
Number evaluate(BinaryKind kind, Number x, Number y);
bool evaluate(Predicate predicate, Number x, Number y);
Number convert(Number x, mlir::Type from, mlir::Type to);

/// The op that combines two partial results of a reduction, and the result for no elements.
BinaryKind combinerOf(Reduction kind);
Number identityOf(Reduction kind, mlir::Type element);

/// The one value of a constant whose elements are all equal.
std::optional<double> uniformValue(mlir::Attribute constant);
std::optional<double> uniformValue(mlir::Value tensor);

} // namespace gpipe::nn
