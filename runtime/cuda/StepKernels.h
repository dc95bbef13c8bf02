// The kernels that the runtime launches for itself, outside any routine.

#pragma once

#include "core/Device.h"

#include <cuda_runtime_api.h>

namespace gpipe::runtime::cuda {

/// Copies of up to 64 KiB share a kernel, which reaches pinned memory in place. For a few bytes,
/// handing over to a copy engine and back would be the whole cost. One from null writes zeros.
cudaError_t enqueueCopies(std::span<const Copy> copies, cudaStream_t stream);

/// See `Device::findNonFinite`.
cudaError_t enqueueFindNonFinite(std::span<const float> values, int *found, cudaStream_t stream);

/// See `Device::sumSquares`.
cudaError_t enqueueSumSquares(std::span<const float *const> terms, size_t elements,
                              std::span<float> parts, cudaStream_t stream);

} // namespace gpipe::runtime::cuda
