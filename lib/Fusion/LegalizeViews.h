// The condition that `--nn-legalize-views` establishes and `--nn-fuse` relies on.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// Whether a kernel or a library can run `op` on its operands as they lie.
bool hasLegalOperands(mlir::Operation *op);

} // namespace gpipe
