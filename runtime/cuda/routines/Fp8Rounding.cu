// Rounds a matrix to 8-bit floats, in two passes: for its largest magnitude, and to scale it. A
// scale is a power of two, so an element's digits depend on the others only if it underflows.

#include "cuda/routines/GridStride.cuh"
#include "gpipe/contract/CudaLimits.h"

#include <cuda_fp8.h>

namespace gpipe::runtime::cuda {
namespace {

using gpipe::cuda::kBlockThreads;
using gpipe::cuda::maximum;
using gpipe::cuda::reduceRow;

/// A load has 8 elements, and a store 16. The blocks fill a large GPU.
constexpr int kLoaded = 8, kStored = 16, kMostMaxima = kScaleBytes / sizeof(float) - 1;
/// A warp that transposes has so many lanes along the rows that it reads, and down the columns.
constexpr int kAcross = 8, kDown = 4;

using Loaded = Pack<__nv_bfloat16, kLoaded>;

struct Source {
  /// Zeros beyond the matrix.
  __device__ Loaded load(const __nv_bfloat16 *matrix, gpipe_int row, gpipe_int column) const {
    Loaded values = gpipe::cuda::repeat<kLoaded>(__nv_bfloat16(0.0F));
    if (row >= extent.rows || column >= extent.columns)
      return values;
    const __nv_bfloat16 *first = matrix + row * extent.leading + column;
    if (isAligned)
      return gpipe::cuda::load<kLoaded>(first);
    for (int i = 0; i < kLoaded; ++i)
      if (column + i < extent.columns)
        values[i] = first[i];
    return values;
  }

  MatrixExtent extent;
  bool isAligned;
};

__global__ void findMaxima(const __nv_bfloat16 *__restrict__ matrix, Source source,
                           gpipe_int pieces, float *__restrict__ maxima) {
  // As integers, magnitudes have the same order, and NaN is the largest.
  uint32_t highest = 0;
  // From the end, which its writer left in the cache. That leaves the start there for the rounding.
  forEachItem(source.extent.rows * pieces, [&](gpipe_int item) {
    gpipe_int row = source.extent.rows * pieces - 1 - item, column = peel(row, pieces) * kStored;
    Loaded halves[] = {source.load(matrix, row, column),
                       source.load(matrix, row, column + kLoaded)};
    uint32_t pairs[kLoaded];
    memcpy(pairs, halves, sizeof pairs);
    for (uint32_t pair : pairs)
      highest = maximum(highest, maximum(pair << 1U, pair << 17U));
  });
  highest = reduceRow<kBlockThreads, uint32_t, maximum<uint32_t>>(highest);
  if (threadIdx.x == 0)
    maxima[blockIdx.x] = __nv_bfloat16(__nv_bfloat16_raw{static_cast<uint16_t>(highest >> 17U)});
}

/// Gives what to multiply the elements by, and stores what undoes that. The maxima follow it.
template <__nv_fp8_interpretation_t Format>
__device__ float agreeOnScale(float *header, int maxima) {
  constexpr int kLargestExponent = Format == __NV_E4M3 ? 8 : 15, kMostShift = 120;
  float most = 0;
  for (auto block = static_cast<int>(threadIdx.x); block < maxima; block += kBlockThreads)
    most = maximum(most, header[1 + block]);
  most = reduceRow<kBlockThreads, float, maximum<float>>(most);
  int exponent = 0;
  bool isFinite = most < INFINITY;
  frexpf(isFinite ? most : 0, &exponent);
  int shift = gpipe::cuda::minimum(kLargestExponent - exponent, kMostShift);
  // Rounding saturates, which would hide an infinity.
  if (blockIdx.x == 0 && threadIdx.x == 0)
    header[0] = isFinite ? ldexpf(1, -shift) : NAN;
  return ldexpf(1, shift);
}

/// `element` gives each of the sixteen.
template <__nv_fp8_interpretation_t Format, typename Element>
__device__ __forceinline__ void storeRounded(uint16_t *to, float scale, Element element) {
  Pack<uint16_t, kStored / 2> pairs;
#pragma unroll
  for (int i = 0; i < kStored / 2; ++i) {
    float2 pair{scale * static_cast<float>(element(2 * i)),
                scale * static_cast<float>(element(2 * i + 1))};
    pairs[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, Format);
  }
  gpipe::cuda::store(to, pairs);
}

/// A row of the result has so many `stores`.
template <__nv_fp8_interpretation_t Format>
__global__ void roundRows(const __nv_bfloat16 *__restrict__ matrix, Source source, float *header,
                          int maxima, uint16_t *__restrict__ result, gpipe_int stores,
                          gpipe_int items) {
  float scale = agreeOnScale<Format>(header, maxima);
  forEachItem(items, [&](gpipe_int item) {
    gpipe_int row = item, column = peel(row, stores) * kStored;
    Loaded halves[] = {source.load(matrix, row, column),
                       source.load(matrix, row, column + kLoaded)};
    storeRounded<Format>(result + item * kStored / 2, scale,
                         [&](int i) { return halves[i / kLoaded][i % kLoaded]; });
  });
}

/// A thread transposes 16 rows of 8 in its registers.
template <__nv_fp8_interpretation_t Format>
__global__ void roundColumns(const __nv_bfloat16 *__restrict__ matrix, Source source, float *header,
                             int maxima, uint16_t *__restrict__ result, gpipe_int stores,
                             gpipe_int items) {
  float scale = agreeOnScale<Format>(header, maxima);
  gpipe_int columns = source.extent.columns, tiles = (columns - 1) / (kAcross * kLoaded) + 1;
  forEachItem(items, [&](gpipe_int item) {
    gpipe_int tile = item / (kAcross * kDown);
    gpipe_int column = (peel(tile, tiles) * kAcross + item % kAcross) * kLoaded;
    gpipe_int store = tile * kDown + item / kAcross % kDown;
    Loaded rows[kStored];
#pragma unroll
    for (int row = 0; row < kStored; ++row)
      rows[row] = source.load(matrix, store * kStored + row, column);
#pragma unroll
    for (int i = 0; i < kLoaded; ++i)
      if (store < stores && column + i < columns)
        storeRounded<Format>(result + ((column + i) * stores + store) * kStored / 2, scale,
                             [&](int row) { return rows[row][i]; });
  });
}

} // namespace

Conversion prepareFp8Rounding(cudaStream_t stream, MatrixExtent from, bool isAligned,
                              bool transposes, bool isGradient) {
  auto countOf = [](gpipe_int size, gpipe_int piece) { return (size + piece - 1) / piece; };
  // Each block of the second pass reads all the maxima, so neither has more blocks than it needs.
  auto threadsFor = [](gpipe_int items) {
    return std::clamp<gpipe_int>(items, 1, gpipe_int{kMostMaxima} * kBlockThreads);
  };
  Source source{from, isAligned};
  gpipe_int packs = countOf(from.columns, kLoaded), pieces = countOf(from.columns, kStored);
  gpipe_int searchers = threadsFor(from.rows * pieces);
  auto search = loadKernel(findMaxima, searchers, stream);
  auto maxima = static_cast<int>(countOf(searchers, kBlockThreads));

  gpipe_int stores = countOf(transposes ? from.rows : from.columns, kStored);
  gpipe_int items = transposes ? countOf(stores, kDown) * kDown * countOf(packs, kAcross) * kAcross
                               : from.rows * stores;
  auto *kernel = transposes ? (isGradient ? roundColumns<__NV_E5M2> : roundColumns<__NV_E4M3>)
                            : (isGradient ? roundRows<__NV_E5M2> : roundRows<__NV_E4M3>);
  auto round = loadKernel(kernel, threadsFor(items), stream);
  return [=](const void *matrix, void *copy) {
    auto *header = static_cast<float *>(copy);
    search(Buffer{matrix}, source, pieces, header + 1);
    round(Buffer{matrix}, source, header, maxima,
          Buffer{static_cast<std::byte *>(copy) + kScaleBytes}, stores, items);
  };
}

} // namespace gpipe::runtime::cuda
