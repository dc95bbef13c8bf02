// Attention through cuDNN's fused kernels.

#pragma once

#include "cuda/Libraries.h"
#include "cuda/attention/Frontend.h"

namespace gpipe::runtime::cuda {

/// For 16 bits, and a shape that `whyNotFused` allows. Throws `Unsupported`, and then does so for
/// both passes: the statistics of one way to compute attention mean nothing to the other.
Routine prepareFusedAttention(Libraries &libraries, const gpipe_routine &routine);

} // namespace gpipe::runtime::cuda
