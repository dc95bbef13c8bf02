// What passes before autodiff need to know of its result.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// The names of the weights that a gradient will reach. It differentiates a copy of the model.
mlir::FailureOr<llvm::DenseSet<mlir::StringAttr>> findWeightsWithGradients(nn::ModelOp model);

} // namespace gpipe
