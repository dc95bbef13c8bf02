// Follows the batch through a model, to learn whether its samples are independent.

#pragma once

#include "Batching/SampleOffsets.h"

namespace gpipe {

struct TrackedBatch {
  /// Of the tensors that follow from the samples, up to `mixer`.
  BatchStrides strides;
  /// The first op that combines or reorders different samples, or null.
  mlir::Operation *mixer = nullptr;
  /// The first op whose result depends on where in the batch a sample is, or null.
  mlir::Operation *positional = nullptr;
  /// Sums over the batch, if they were allowed.
  llvm::SmallVector<nn::ReduceOp> totals;
  /// Lookups that keep the samples apart only if the data's indices stay within a sample.
  llvm::SmallVector<std::pair<mlir::Operation *, BlockLookup>> uncheckedLookups;
};

/// Finds nothing in a model of one sample. With `allowsTotals`, it goes on past sums over the
/// batch.
TrackedBatch trackBatch(nn::ModelOp model, KnownValues &known, bool allowsTotals = false);

} // namespace gpipe
