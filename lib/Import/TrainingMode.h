// Dropout and batch normalisation in training mode. What they compute depends on the program, and
// on where the samples lie, so each stays a placeholder until the batch has its final size. No
// placeholder leaves the importer.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// Its results are what is kept of `x`, and the mask.
mlir::Operation *createDropout(nn::Builder &b, mlir::Value x, double ratio, bool isSeeded);

/// `running` is the running mean and variance, as vectors, and optionally a scalar that takes the
/// place of `momentum`; or it is empty. The results are `x`
/// normalised along axis 1, and the next value of each of `running`.
mlir::Operation *createBatchNorm(nn::Builder &b, mlir::Value x, mlir::ValueRange running,
                                 float epsilon, float momentum);

bool isDropout(mlir::Operation *op);
bool isBatchNorm(mlir::Operation *op);

/// In the model's order.
llvm::SmallVector<mlir::Operation *> placeholdersOf(nn::ModelOp model);

/// Gives the batch's stride in a placeholder's input. Without one, it has no samples.
void setSampleStride(mlir::Operation *placeholder, int64_t stride);

/// `x` normalised along axis 1 by a vector of means and one of variances.
mlir::Value normalizeChannels(nn::Builder &b, mlir::Value x, mlir::Value mean, mlir::Value variance,
                              float epsilon);

/// For a model that only infers: dropout is off, and batch normalisation is as ONNX defines it.
/// Throws `Error` on a dropout with a seed, whose author expects one particular mask.
void lowerForInference(nn::ModelOp model);

/// For a model that trains too: dropout is off, and batch normalisation uses its running
/// statistics.
void lowerForEvaluation(nn::ModelOp model);

/// Also has each buffer assigned once a step, and records them on the module. Throws `Error`.
void lowerForTraining(nn::ModelOp model, int64_t microBatches);

} // namespace gpipe
