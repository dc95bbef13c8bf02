// Repeats ops that treat each token alone, on operands that are packed into rows.

#pragma once

#include "Lengths/PackedRows.h"

namespace gpipe {

/// For an op that keeps its operands' rank, or a reshape. It does nothing along the positions.
/// `strides` are those of its result.
mlir::Value repeatOnRows(nn::Builder &b, mlir::Operation *op, TokenStrides strides, int64_t samples,
                         mlir::ValueRange operands);

/// For a pad or a concatenation along the positions, whose operands were packed as `reads` say.
mlir::Value joinAlongPositions(nn::Builder &b, mlir::Operation *op, TokenStrides strides,
                               int64_t samples, PackedRows &rows,
                               llvm::ArrayRef<mlir::Value> operands,
                               llvm::ArrayRef<TokenRead> reads);

// For these two, an operand that has no tokens is null.
mlir::Value multiplyRows(nn::Builder &b, nn::MatmulOp gemm, llvm::ArrayRef<mlir::Value> operands);
mlir::Value routeRows(nn::Builder &b, nn::RoutedMatmulOp gemm,
                      llvm::ArrayRef<mlir::Value> operands);
mlir::Value gatherRows(nn::Builder &b, nn::GatherOp gather, llvm::ArrayRef<mlir::Value> operands);

} // namespace gpipe
