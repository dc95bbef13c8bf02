// What elementwise `nn` ops do to one element, in the `arith` and `math` dialects.

#pragma once

#include "nn/Numbers.h"

#include "mlir/IR/Builders.h"

namespace gpipe {

/// These also work on vectors, which is how the CPU's kernels finish a reduction.
mlir::Value buildConstant(mlir::ImplicitLocOpBuilder &b, mlir::Type type, nn::Number value);
mlir::Value buildBinary(mlir::ImplicitLocOpBuilder &b, nn::BinaryKind kind, mlir::Value x,
                        mlir::Value y);

mlir::Value buildScalarOp(mlir::ImplicitLocOpBuilder &b, mlir::Operation *elementwise,
                          mlir::ValueRange operands);

} // namespace gpipe
