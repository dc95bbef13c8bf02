// Where the samples lie in a tensor, and how each op moves them.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// The element at row-major index `i` of a tensor belongs to sample `i / stride % batch`. Unlike
/// an axis number, that stride survives any reshape, and is the same at every batch size.
using BatchStrides = llvm::DenseMap<mlir::Value, int64_t>;

/// The one axis that holds the whole batch, which must have more than one sample.
std::optional<int64_t> axisOfBatch(mlir::Value tensor, int64_t stride, int64_t batch);

/// Where an axis of an operand ends up in the first result, if the op treats its positions
/// independently and keeps them all.
std::optional<int64_t> axisInResult(mlir::OpOperand &operand, int64_t axis);

/// The batch's stride in the first result, given that in an operand. Nothing if samples mix.
std::optional<int64_t> strideInResult(mlir::OpOperand &operand, int64_t stride, int64_t batch);

/// The reverse. Nothing if the operand does not run along the batch of the first result.
std::optional<int64_t> strideInOperand(mlir::OpOperand &operand, int64_t stride, int64_t batch);

/// Gives each element of a tensor like `like` its sample's entry of `values`.
mlir::Value spreadOverSamples(nn::Builder &b, mlir::Value values, mlir::Value like, int64_t stride);

} // namespace gpipe
