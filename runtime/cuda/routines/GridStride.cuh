// What the hand-written kernels share: a grid that strides over items, and packs of any float type.

#pragma once

#include "cuda/routines/Launch.h"
#include "cuda/routines/Routines.h"
#include "gpipe/kernels.cuh"

#include <algorithm>
#include <type_traits>

namespace gpipe::runtime::cuda {

/// Calls `body` with this thread's share of the numbers below `items`.
template <typename Body>
__device__ __forceinline__ void forEachItem(gpipe_int items, Body body) {
  gpipe_int stride = static_cast<gpipe_int>(gridDim.x) * blockDim.x;
  for (gpipe_int item = static_cast<gpipe_int>(blockIdx.x) * blockDim.x + threadIdx.x; item < items;
       item += stride)
    body(item);
}

template <int Count, typename Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < Count; ++i)
    body(i);
}

/// Divides `item` by `extent` and returns the remainder: its coordinate on the innermost axis. A
/// GPU divides 32 bits several times faster than 64.
__device__ __forceinline__ gpipe_int peel(gpipe_int &item, gpipe_int extent) {
  gpipe_int whole = item;
  item = (item | extent) >> 32 == 0 ? static_cast<uint32_t>(item) / static_cast<uint32_t>(extent)
                                    : item / extent;
  return whole - item * extent;
}

/// Loads a kernel that strides over `items`, and returns a function that launches it.
template <typename... Parameters>
auto loadKernel(void (*written)(Parameters...), gpipe_int items, cudaStream_t stream,
                unsigned threads = gpipe::cuda::kBlockThreads) {
  constexpr gpipe_int kMostBlocks = 1 << 20;
  gpipe_int blocks = std::clamp<gpipe_int>((items + threads - 1) / threads, 1, kMostBlocks);
  return [launch = Launch(GPIPE_ENTRY(written), static_cast<unsigned>(blocks), threads, stream)](
             Parameters... values) {
    void *arguments[] = {static_cast<void *>(&values)...};
    launch(arguments);
  };
}

using gpipe::cuda::Pack;

template <typename P>
using ElementOf = std::remove_extent_t<decltype(P::elements)>;
template <typename P>
inline constexpr int kWidthOf = std::extent_v<decltype(P::elements)>;
template <typename P>
using Floats = Pack<float, kWidthOf<P>>;

/// Its parameter is a copy, so that the whole pack is loaded at once.
template <typename To, typename From, int Width>
__device__ __forceinline__ Pack<To, Width> convert(Pack<From, Width> from) {
  Pack<To, Width> to;
  for (int i = 0; i < Width; ++i)
    to[i] = static_cast<To>(static_cast<float>(from[i]));
  return to;
}

template <typename T, int Width>
__device__ __forceinline__ void operator+=(Pack<float, Width> &sums, Pack<T, Width> terms) {
  for (int i = 0; i < Width; ++i)
    sums[i] += static_cast<float>(terms[i]);
}

/// Calls `prepare` with a value of the float type.
template <typename Prepare>
auto withFloat(gpipe_type type, Prepare prepare) {
  if (type == GPIPE_F32)
    return prepare(0.0F);
  return type == GPIPE_BF16 ? prepare(__nv_bfloat16()) : prepare(__half());
}

/// Calls `prepare` with a `Pack` of the float type: of 16 bytes if rows of `length` divide into
/// those, and else of one element.
template <typename Prepare>
auto withPack(gpipe_type type, gpipe_int length, Prepare prepare) {
  return withFloat(type, [&](auto element) {
    using T = decltype(element);
    constexpr int kWidth = 16 / sizeof(T);
    return length % kWidth == 0 ? prepare(Pack<T, kWidth>()) : prepare(Pack<T, 1>());
  });
}

} // namespace gpipe::runtime::cuda
