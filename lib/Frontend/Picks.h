// A lookup of one element in each row, as a loss picks its label's.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// Replaces each such lookup by ops that treat each row alone: by `nn.cross_entropy` where it picks
/// from a log-softmax. Its `nn.flat_index` must not be expanded yet.
void rewritePicks(nn::ModelOp model);

} // namespace gpipe
