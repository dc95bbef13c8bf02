// What generated CUDA kernels include.

#pragma once

#include "gpipe/launch.h"

#include <cmath>
#include <cstdint>

// What `cudaLaunchKernel` takes for a kernel. The emulator has its own definition.
#ifndef GPIPE_ENTRY
#define GPIPE_ENTRY(kernel) reinterpret_cast<const void *>(kernel)
#endif

namespace gpipe::cuda {

/// Unlike fmaxf and fminf, these propagate NaN.
template <typename T>
__device__ __forceinline__ T maximum(T a, T b) {
  return a > b || a != a ? a : b; // NOLINT(misc-redundant-expression): it finds NaN.
}

template <typename T>
__device__ __forceinline__ T minimum(T a, T b) {
  return a < b || a != a ? a : b; // NOLINT(misc-redundant-expression): it finds NaN.
}

template <typename T>
__device__ __forceinline__ T sum(T a, T b) {
  return a + b;
}

/// Combines `value` over the threads that share a row, a warp or a whole block, and gives each of
/// them the result. The order is fixed, so the bits are too.
template <int Threads, typename T, T (*Combine)(T, T)>
__device__ __forceinline__ T reduceRow(T value) {
  constexpr int kWarp = 32;
  static_assert(Threads % kWarp == 0);
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = Combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
  if constexpr (Threads > kWarp) {
    __shared__ T partials[Threads / kWarp];
    __syncthreads(); // The previous reduction may still be reading them.
    if (threadIdx.x % kWarp == 0)
      partials[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = partials[0];
    for (int warp = 1; warp < Threads / kWarp; ++warp)
      value = Combine(value, partials[warp]);
  }
  return value;
}

} // namespace gpipe::cuda
