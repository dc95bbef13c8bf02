// What a rank's routines share: its compute stream, its library handles and the user's options.

#pragma once

#include "core/Device.h"
#include "cuda/Check.h"

namespace gpipe::runtime::cuda {

/// Handles are made on first use, which takes time and memory that many models do not need.
class Libraries {
public:
  Libraries(cudaStream_t stream, const PlatformOptions &options)
      : stream(stream), options(options) {}

  cublasLtHandle_t blas() {
    if (!blasHandle)
      blasHandle = own(cublasLtCreate, cublasLtDestroy);
    return blasHandle.get();
  }

  cudnnHandle_t dnn() {
    if (!dnnHandle) {
      dnnHandle = own(cudnnCreate, cudnnDestroy);
      check(cudnnSetStream(dnnHandle.get(), stream));
    }
    return dnnHandle.get();
  }

  cudaStream_t stream;
  PlatformOptions options;

private:
  Owned<cublasLtHandle_t> blasHandle;
  Owned<cudnnHandle_t> dnnHandle;
};

/// Of the thread's GPU.
inline int currentAttribute(cudaDeviceAttr attribute) {
  int gpu = 0, value = 0;
  check(cudaGetDevice(&gpu));
  check(cudaDeviceGetAttribute(&value, attribute, gpu));
  return value;
}

/// As in 90 for 9.0.
inline int currentCapability() {
  return 10 * currentAttribute(cudaDevAttrComputeCapabilityMajor) +
         currentAttribute(cudaDevAttrComputeCapabilityMinor);
}

/// Plans a routine. What it returns only enqueues work on the stream, so that a graph can
/// capture it. A lookup sets `badIndex`, in host memory, when it meets an index out of range.
Routine prepareRoutine(Libraries &libraries, const gpipe_routine &routine, int *badIndex);

} // namespace gpipe::runtime::cuda
