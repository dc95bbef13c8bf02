// Follows the batch through a model, to learn whether its samples are independent.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// The first op that combines or reorders different samples, or null. A lookup along the batch is
/// trusted not to: that is how exporters spell masks.
mlir::Operation *findSampleMixer(nn::ModelOp model);

} // namespace gpipe
