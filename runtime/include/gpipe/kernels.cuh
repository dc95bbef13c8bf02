// What generated CUDA kernels include.

#pragma once

#include "gpipe/launch.h"

#include <cmath>
#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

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

/// Within 1e-7 of tanhf, which is plenty beside 16-bit floats, in a third of its instructions.
__device__ __forceinline__ float quickTanh(float x) { return 1 - __fdividef(2, __expf(2 * x) + 1); }

/// Gives 0 in place of a subnormal, which makes it one instruction.
__device__ __forceinline__ float quickExp2(float x) {
#ifdef __CUDACC__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return x < -126 ? 0 : exp2f(x);
#endif
}

/// Within 3e-7 of erff, in under half of its instructions. The polynomial is a fit of log2(erfc).
__device__ __forceinline__ float quickErf(float x) {
  constexpr float kTerms[] = {3.50757793e-4F, -1.21634989e-3F, -1.16752693e-3F, 0.028552087F,
                              -0.148597702F,  -0.918395936F,   -1.62790978F};
  float size = fabsf(x), sum = -3.25045257e-5F;
#pragma unroll
  for (float term : kTerms)
    sum = fmaf(sum, size, term);
  return copysignf(1 - quickExp2(sum * size), x);
}

//===--- Memory ---===//

/// Neighbouring elements that one instruction moves, or a value for each of them.
template <typename T, int Width>
struct alignas(sizeof(T) * (Width & -Width) < 16 ? sizeof(T) * (Width & -Width) : 16) Pack {
  __device__ T &operator[](int element) { return elements[element]; }
  __device__ const T &operator[](int element) const { return elements[element]; }

  T elements[Width];
};

template <int Width, typename T>
__device__ __forceinline__ Pack<T, Width> load(const T *first) {
  return *reinterpret_cast<const Pack<T, Width> *>(first);
}
template <int Width, typename T>
__device__ __forceinline__ void store(T *first, const Pack<T, Width> &pack) {
  *reinterpret_cast<Pack<T, Width> *>(first) = pack;
}
template <int Width, typename T>
__device__ __forceinline__ Pack<T, Width> repeat(T value) {
  Pack<T, Width> pack;
  for (int element = 0; element < Width; ++element)
    pack[element] = value;
  return pack;
}

/// The buffers of a fused launch of kernels, as one parameter.
template <int Count>
struct Buffers {
  struct AnyPointer {
    template <typename T>
    __device__ operator T *() const {
      return static_cast<T *>(pointer);
    }
    void *pointer;
  };
  __device__ AnyPointer operator[](int number) const { return {pointers[number]}; }

  void *pointers[Count];
};

//===--- Reductions. Each has a fixed order, so its bits are fixed too. ---===//

inline constexpr unsigned kWholeWarp = 0xffffffffU;

/// Combines `value` over the neighbouring threads that share a row, part of a warp or a whole
/// block, and gives each of them the result.
template <int Threads, typename T, T (*Combine)(T, T)>
__device__ __forceinline__ T reduceRow(T value) {
  for (int distance = (Threads < kWarpThreads ? Threads : kWarpThreads) / 2; distance > 0;
       distance /= 2)
    value = Combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  if constexpr (Threads > kWarpThreads) {
    __shared__ T partials[Threads / kWarpThreads];
    __syncthreads(); // The previous reduction may still be reading them.
    if (threadIdx.x % kWarpThreads == 0)
      partials[threadIdx.x / kWarpThreads] = value;
    __syncthreads();
    value = partials[0];
    for (int warp = 1; warp < Threads / kWarpThreads; ++warp)
      value = Combine(value, partials[warp]);
  }
  return value;
}

/// One array for all of a fused launch's kernels, which would otherwise each add their own.
template <typename T>
__device__ __forceinline__ T *sharedByColumns() {
  __shared__ T values[kBlockThreads * kWidestPack];
  return values;
}

/// Likewise, where a block has `Columns` items side by side, so that the threads which share one
/// are `Columns` apart.
template <int Columns, typename T, T (*Combine)(T, T), int Width>
__device__ __forceinline__ void reduceColumns(Pack<T, Width> &values) {
  constexpr int kGroupThreads = Columns > kWarpThreads ? Columns : kWarpThreads;
  constexpr int kGroups = kBlockThreads / kGroupThreads;
  for (int distance = kWarpThreads / 2; distance >= Columns; distance /= 2)
    for (int element = 0; element < Width; ++element)
      values[element] =
          Combine(values[element], __shfl_xor_sync(kWholeWarp, values[element], distance));

  T *partials = sharedByColumns<T>() + threadIdx.x % Columns;
  __syncthreads(); // The previous reduction may still be reading them.
  if (threadIdx.x % kGroupThreads < Columns)
    for (int element = 0; element < Width; ++element)
      partials[(threadIdx.x / kGroupThreads * Width + element) * Columns] = values[element];
  __syncthreads();
  for (int element = 0; element < Width; ++element) {
    values[element] = partials[element * Columns];
    for (int group = 1; group < kGroups; ++group)
      values[element] = Combine(values[element], partials[(group * Width + element) * Columns]);
  }
}

/// `Parts` blocks share the same columns. Each leaves its partial results, and whichever finishes
/// last combines them all, in the order of the parts.
template <int Columns, int Width, int Parts, int Reductions>
class GridReduction {
public:
  __device__ GridReduction(Scratch scratch, int tile)
      : counter(scratch.counters + tile),
        partials(scratch.partials + tile * (Reductions * Parts * kValues) + threadIdx.x % Columns) {
  }

  __device__ void leave(int reduction, int part, const Pack<float, Width> &values) const {
    if (threadIdx.x < Columns)
      for (int element = 0; element < Width; ++element)
        *at(reduction, part, element) = values[element];
  }

  __device__ bool isLast() const {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
      last = atomicAdd(counter, 1U) == Parts - 1;
      if (last)
        *counter = 0;
      __threadfence();
    }
    __syncthreads();
    return last;
  }

  template <float (*Combine)(float, float)>
  __device__ Pack<float, Width> collect(int reduction, float identity) const {
    Pack<float, Width> values = repeat<Width>(identity);
    // Past the SM's own cache, which does not see other blocks' stores.
    for (int part = threadIdx.x / Columns; part < Parts; part += kBlockThreads / Columns)
      for (int element = 0; element < Width; ++element)
        values[element] = Combine(values[element], __ldcg(at(reduction, part, element)));
    reduceColumns<Columns, float, Combine>(values);
    return values;
  }

private:
  static constexpr int kValues = Columns * Width;

  __device__ float *at(int reduction, int part, int element) const {
    return partials + (reduction * Parts + part) * kValues + element * Columns;
  }

  unsigned *counter;
  float *partials;
};

} // namespace gpipe::cuda
