#include "cuda/StepKernels.h"
#include "gpipe/kernels.cuh"

#include <algorithm>

namespace gpipe::runtime::cuda {
namespace {

constexpr unsigned kThreads = 256, kMostCopies = 64, kMostBlocks = 2048;
constexpr size_t kMostSmallBytes = size_t{64} << 10U;

struct SmallCopies {
  Copy items[kMostCopies];
};

/// A row of blocks for each copy, and a thread for each byte, since they need not be aligned.
__global__ void __launch_bounds__(kThreads) copySmall(const __grid_constant__ SmallCopies copies) {
  Copy copy = copies.items[blockIdx.y];
  if (unsigned at = blockIdx.x * kThreads + threadIdx.x; at < copy.bytes)
    static_cast<char *>(copy.to)[at] = copy.from ? static_cast<const char *>(copy.from)[at] : '\0';
}

__device__ bool isNonFinite(unsigned bits) {
  constexpr unsigned kExponent = 0x7f800000;
  return (bits & kExponent) == kExponent;
}

__global__ void __launch_bounds__(kThreads)
    findNonFinite(const uint4 *__restrict__ vectors, size_t count, int *found) {
  bool any = false;
  for (size_t at = size_t{blockIdx.x} * kThreads + threadIdx.x; at < count;
       at += size_t{gridDim.x} * kThreads) {
    uint4 bits = vectors[at];
    any |= isNonFinite(bits.x) || isNonFinite(bits.y) || isNonFinite(bits.z) || isNonFinite(bits.w);
  }
  if (any)
    *found = 1;
}

/// A block for each part.
__global__ void __launch_bounds__(kThreads)
    sumSquares(const float *const *__restrict__ terms, size_t termCount, size_t elements,
               float *__restrict__ parts) {
  const float *firstTerm = terms[0];
  size_t end = elements * (blockIdx.x + 1) / gridDim.x;
  float squares = 0;
  for (size_t at = elements * blockIdx.x / gridDim.x + threadIdx.x; at < end; at += kThreads) {
    float value = firstTerm[at];
    for (size_t term = 1; term < termCount; ++term)
      value += terms[term][at];
    squares += value * value;
  }
  squares = gpipe::cuda::reduceRow<kThreads, float, gpipe::cuda::sum<float>>(squares);
  if (threadIdx.x == 0)
    parts[blockIdx.x] = squares;
}

size_t blocksFor(size_t items) { return (items + kThreads - 1) / kThreads; }

} // namespace

cudaError_t enqueueCopies(std::span<const Copy> copies, cudaStream_t stream) {
  static const void *const kEntry = GPIPE_ENTRY(&copySmall);
  SmallCopies small{};
  dim3 grid(0, 0);
  cudaError_t status = cudaSuccess;
  for (size_t index = 0; index < copies.size() && status == cudaSuccess; ++index) {
    const Copy &copy = copies[index];
    if (copy.bytes > kMostSmallBytes) {
      status = copy.from
                   ? cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream)
                   : cudaMemsetAsync(copy.to, 0, copy.bytes, stream);
    } else if (copy.bytes > 0) {
      small.items[grid.y++] = copy;
      grid.x = std::max<unsigned>(grid.x, blocksFor(copy.bytes));
    }
    bool isLast = index + 1 == copies.size();
    if (status == cudaSuccess && (grid.y == kMostCopies || (isLast && grid.y > 0))) {
      void *arguments[] = {&small};
      status = cudaLaunchKernel(kEntry, grid, kThreads, arguments, 0, stream);
      grid = dim3(0, 0);
    }
  }
  return status;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes through it.
cudaError_t enqueueFindNonFinite(std::span<const float> values, int *found, cudaStream_t stream) {
  static const void *const kEntry = GPIPE_ENTRY(&findNonFinite);
  const auto *vectors = reinterpret_cast<const uint4 *>(values.data());
  size_t count = values.size_bytes() / sizeof(uint4);
  if (count == 0)
    return cudaSuccess;
  void *arguments[] = {static_cast<void *>(&vectors), &count, static_cast<void *>(&found)};
  auto blocks = static_cast<unsigned>(std::min<size_t>(blocksFor(count), kMostBlocks));
  return cudaLaunchKernel(kEntry, blocks, kThreads, arguments, 0, stream);
}

cudaError_t enqueueSumSquares(std::span<const float *const> terms, size_t elements,
                              std::span<float> parts, cudaStream_t stream) {
  static const void *const kEntry = GPIPE_ENTRY(&sumSquares);
  const float *const *termList = terms.data();
  size_t termCount = terms.size();
  float *partList = parts.data();
  void *arguments[] = {static_cast<void *>(&termList), &termCount, &elements,
                       static_cast<void *>(&partList)};
  return cudaLaunchKernel(kEntry, static_cast<unsigned>(parts.size()), kThreads, arguments, 0,
                          stream);
}

} // namespace gpipe::runtime::cuda
