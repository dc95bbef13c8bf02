// Included ahead of a `.cu` file, this lets the host compiler build it for the emulator.

#pragma once

#include <cstdint>
#include <cstring>
#include <cuda_runtime_api.h>
#include <functional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace gpipe::emulator {

/// A kernel with its arguments copied, as a launch copies them.
struct BoundKernel {
  std::function<void()> runThread;
  std::vector<const void *> pointers;
};

void registerKernel(const void *entry, std::function<BoundKernel(void **arguments)> bind);

template <typename T>
T takeArgument(void **&arguments, BoundKernel &bound) {
  T value = *static_cast<T *>(*arguments++);
  if constexpr (std::is_pointer_v<T>)
    bound.pointers.push_back(value);
  return value;
}

template <typename... Parameters>
const void *entryOf(void (*kernel)(Parameters...)) {
  const auto *entry = reinterpret_cast<const void *>(kernel);
  registerKernel(entry, [kernel](void **arguments) {
    BoundKernel bound;
    // Braces evaluate from left to right.
    std::tuple<Parameters...> values{takeArgument<Parameters>(arguments, bound)...};
    bound.runThread = [kernel, values] { std::apply(kernel, values); };
    return bound;
  });
  return entry;
}

void waitForBlock();
uint64_t exchangeInWarp(unsigned mask, uint64_t bits, int laneDifference);

} // namespace gpipe::emulator

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names.

#define GPIPE_ENTRY(kernel) ::gpipe::emulator::entryOf(kernel)

// A host thread runs one block at a time.
#undef __shared__
#define __shared__ static thread_local
#undef __launch_bounds__
#define __launch_bounds__(...)

inline thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() { gpipe::emulator::waitForBlock(); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int laneDifference) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  bits = gpipe::emulator::exchangeInWarp(mask, bits, laneDifference);
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
