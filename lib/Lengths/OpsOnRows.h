// Repeats ops that treat each token alone, on operands that are packed into rows.

#pragma once

#include "Lengths/TokenStrides.h"

namespace gpipe {

/// For an op that keeps its operands' rank, or a reshape. It does nothing along the positions.
/// `strides` are those of its result.
mlir::Value repeatOnRows(nn::Builder &b, mlir::Operation *op, TokenStrides strides, int64_t samples,
                         mlir::ValueRange operands);

// For these two, an operand that has no tokens is null.
mlir::Value multiplyRows(nn::Builder &b, nn::MatmulOp gemm, llvm::ArrayRef<mlir::Value> operands);
mlir::Value gatherRows(nn::Builder &b, nn::GatherOp gather, llvm::ArrayRef<mlir::Value> operands);

} // namespace gpipe
