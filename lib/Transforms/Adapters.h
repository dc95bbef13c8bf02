// Which weights can take a low-rank adapter, and how `--nn-add-adapters` sees them.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// The rows and columns of a weight: its first axis that is longer than 1, and all that follow.
std::array<int64_t, 2> asMatrix(llvm::ArrayRef<int64_t> shape);

/// The operands of GEMMs, convolutions and lookups that read a matrix or a filter. A weight can
/// take an adapter if there are any.
llvm::SmallVector<mlir::OpOperand *> layersReading(nn::WeightOp weight);

/// Whether a layer's inputs run along the weight's rows, as in `x W`, and not along its columns.
bool sumsOverRows(mlir::OpOperand &reader);

} // namespace gpipe
