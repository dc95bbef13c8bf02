// Buffers that a forward pass gives new values.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// Moves each `nn.assign` to the update phase, and returns the names of its buffers. All
/// micro-batches compute the same new value, or else there is only one. An assignment from a batch
/// normalisation is dropped: it only kept that alive, which updates its own statistics.
llvm::SmallVector<llvm::StringRef> lowerBufferUpdates(nn::ModelOp model, int64_t microBatches);

} // namespace gpipe
