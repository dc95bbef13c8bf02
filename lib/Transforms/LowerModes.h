// Expands dropout and batch normalisation into what they compute in each model.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// What `--nn-lower-modes` does in a module that only infers: dropout is off, and batch
/// normalisation is as ONNX defines it. Throws `Error` on a dropout with a seed.
void lowerForInference(nn::ModelOp model);

} // namespace gpipe
