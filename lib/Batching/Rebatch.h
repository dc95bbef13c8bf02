// Changes the batch size of a model whose graph takes only one.

#pragma once

#include "Import/KnownValues.h"
#include "nn/Builder.h"

namespace gpipe {

/// Makes a model of one sample compute the same for each of `batch` samples. An output that starts
/// with an axis of 1 has its samples along that, and any other gets a new first axis for them.
void mapOverSamples(nn::ModelOp model, int64_t batch);

struct ResizeObstacle {
  mlir::Operation *op;
  /// Completes a sentence about `op`.
  const char *reason;
};

/// Gives a model of several samples `batch` of them instead, or leaves it as it is and says why.
std::optional<ResizeObstacle> resizeBatch(nn::ModelOp model, int64_t batch, KnownValues &known);

/// As in "node 'mean'".
std::string describe(mlir::Operation *op);

/// A builder that inserts after `op`, and refuses tensors that are too large.
nn::Builder builderAfter(mlir::Operation *op);

/// A copy of `op` on other operands, where each result takes the shape that `shapeFor` gives it.
mlir::Operation *repeatOp(nn::Builder &b, mlir::Operation *op, mlir::ValueRange operands,
                          llvm::function_ref<nn::Shape(mlir::OpResult)> shapeFor);

} // namespace gpipe
