// What a model lets the passes of this folder do.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// An op for whose sake `--nn-split-ops` refuses the module, or null. Each rank would have only a
/// term of the gradient that its formula needs whole.
nn::CustomGradientOp findNonlinearGradient(mlir::ModuleOp module);

/// The fewest words in a weight that `--nn-split-vocabulary` would split, or 0 if there is none.
int64_t countWords(mlir::ModuleOp module);

} // namespace gpipe
