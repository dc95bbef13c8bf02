// Which weights can take a low-rank adapter, and how `--nn-add-adapters` sees them.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// Whether it is a stack with a matrix for each expert.
bool holdsExperts(nn::WeightOp weight);

/// Those of B and A. Each expert has its own. Any other weight's rows are its first axis that is
/// longer than 1, and its columns all that follow.
std::array<nn::Shape, 2> factorShapesOf(nn::WeightOp weight, int64_t rank);

/// The operands of GEMMs, convolutions and lookups that read a matrix or a filter. A weight can
/// take an adapter if there are any.
llvm::SmallVector<mlir::OpOperand *> layersReading(nn::WeightOp weight);

/// Whether a layer's inputs run along the weight's rows, as in `x W`, and not along its columns.
bool sumsOverRows(mlir::OpOperand &reader);

} // namespace gpipe
