// Which tensors keep 32 bits in any precision, for the sake of what reads them.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// Whether it adds up the gradient of a sharded weight over the replicas.
bool scattersGradient(mlir::Operation *op);

/// With `narrowsGradients`, those that replicas add up need not be wide.
bool isReadWide(mlir::Value tensor, bool narrowsGradients = false);

} // namespace gpipe
