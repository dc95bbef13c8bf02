// Attention by kernels of our own for compute capability 9.0.

#pragma once

#include "core/Device.h"

#include <cuda_runtime_api.h>

namespace gpipe::runtime::cuda {

/// For 16 bits, and a shape that `suitsHopperKernels`.
Routine prepareHopperAttention(cudaStream_t stream, const gpipe_routine &routine,
                               int multiprocessors);

} // namespace gpipe::runtime::cuda
