// The emulated GPUs: their memory, and streams whose work runs late and in a seeded random order.

#pragma once

#include "formats/Error.h"

#include <cuda_runtime_api.h>
#include <deque>
#include <functional>
#include <random>

// NOLINTNEXTLINE(readability-identifier-naming): CUDA's headers name this type.
struct CUstream_st {
  int device;
  /// Each returns false while it has to wait for another stream.
  std::deque<std::function<bool()>> work;
};

namespace gpipe::emulator {

/// Reports a use of CUDA that could go wrong on a real GPU.
template <typename... Parts>
[[noreturn]] void violation(const Parts &...parts) {
  throw Error("the CUDA emulator found a fault: ", parts...);
}

/// Only one host thread drives each GPU, and it also does that GPU's work.
struct Gpu {
  std::vector<cudaStream_t> streams;
  /// Seeded by `GPIPE_EMULATOR_SEED`.
  std::mt19937_64 random;

  bool isBusy() const;
  /// Runs work until `stream` is empty, and says whether it got that far.
  bool drain(cudaStream_t stream);
};

/// `GPIPE_EMULATOR_GPUS`, or 64.
int gpuCount();
int &currentDevice();
Gpu &currentGpu();

/// The depth of this thread's open NCCL groups.
int &openGroups();

void enqueueWaiting(cudaStream_t stream, std::function<bool()> work);
void enqueue(cudaStream_t stream, std::function<void()> work);

/// The "device" of pinned host memory.
inline constexpr int kPinned = -1;

/// Fresh memory is poisoned: each float in it is NaN.
void *allocate(size_t bytes, int device);
void release(void *memory);
bool isPinned(const void *memory);

/// Checks that the bytes lie within one allocation of the current GPU.
void checkOnDevice(const void *memory, size_t bytes, const char *what);

} // namespace gpipe::emulator
