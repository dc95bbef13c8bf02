// Scales a matrix and rounds it to 8-bit floats. A scale is a power of two, so an element's digits
// depend on the others only if it underflows.

#include "cuda/routines/GridStride.cuh"
#include "gpipe/contract/CudaLimits.h"

#include <cuda_fp8.h>

namespace gpipe::runtime::cuda {
namespace {

/// A load has 8 elements, and a store 16.
constexpr int kLoaded = 8, kStored = 16;
/// So many threads that transpose lie along the rows that they read, and down the columns. Both
/// their loads and their stores then fill whole lines of the cache.
constexpr int kAcross = 8, kDown = 16;

/// Two elements a word. Held apart, they would take twice the registers.
struct Loaded {
  __device__ float operator[](int i) const {
    uint32_t bits = i % 2 == 0 ? words[i / 2] << 16U : words[i / 2] & 0xFFFF0000U;
    float value = 0;
    memcpy(&value, &bits, sizeof bits);
    return value;
  }

  Pack<uint32_t, kLoaded / 2> words;
};

struct Source {
  /// Zeros beyond the matrix.
  __device__ Loaded load(const __nv_bfloat16 *matrix, gpipe_int row, gpipe_int column) const {
    Loaded values{};
    if (row >= extent.rows || column >= extent.columns)
      return values;
    const auto *first = reinterpret_cast<const uint16_t *>(matrix) + row * extent.leading + column;
    if (isAligned)
      return {gpipe::cuda::load<kLoaded / 2>(reinterpret_cast<const uint32_t *>(first))};
    for (int i = 0; i < kLoaded; ++i)
      if (column + i < extent.columns)
        values.words[i / 2] |= uint32_t{first[i]} << (i % 2 * 16);
    return values;
  }

  MatrixExtent extent;
  bool isAligned;
};

/// Gives what to multiply the elements by, and stores what undoes that.
template <__nv_fp8_interpretation_t Format>
__device__ float scaleFor(float largest, float *inverse) {
  constexpr int kLargestExponent = Format == __NV_E4M3 ? 8 : 15, kMostShift = 120;
  // It may have been found before the elements were rounded to bfloat16.
  largest = __nv_bfloat16(largest);
  int exponent = 0;
  bool isFinite = largest < INFINITY;
  frexpf(isFinite ? largest : 0, &exponent);
  int shift = gpipe::cuda::minimum(kLargestExponent - exponent, kMostShift);
  // Rounding saturates, which would hide an infinity.
  if (blockIdx.x == 0 && threadIdx.x == 0)
    *inverse = isFinite ? ldexpf(1, -shift) : NAN;
  return ldexpf(1, shift);
}

/// `element` gives each of the sixteen.
template <__nv_fp8_interpretation_t Format, typename Element>
__device__ __forceinline__ void storeRounded(uint16_t *to, float scale, Element element) {
  Pack<uint16_t, kStored / 2> pairs;
#pragma unroll
  for (int i = 0; i < kStored / 2; ++i) {
    float2 pair{scale * element(2 * i), scale * element(2 * i + 1)};
    pairs[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, Format);
  }
  gpipe::cuda::store(to, pairs);
}

/// A row of the result has so many `stores`.
template <__nv_fp8_interpretation_t Format>
__global__ void roundRows(const __nv_bfloat16 *__restrict__ matrix, Source source,
                          const float *largest, float *inverse, uint16_t *__restrict__ result,
                          gpipe_int stores, gpipe_int items) {
  float scale = scaleFor<Format>(*largest, inverse);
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
__global__ void __launch_bounds__(gpipe::cuda::kBlockThreads, 2)
    roundColumns(const __nv_bfloat16 *__restrict__ matrix, Source source, const float *largest,
                 float *inverse, uint16_t *__restrict__ result, gpipe_int stores, gpipe_int items) {
  float scale = scaleFor<Format>(*largest, inverse);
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

Fp8Rounding prepareFp8Rounding(cudaStream_t stream, MatrixExtent from, bool isAligned,
                               bool transposes, bool isGradient) {
  auto countOf = [](gpipe_int size, gpipe_int piece) { return (size + piece - 1) / piece; };
  Source source{from, isAligned};
  gpipe_int packs = countOf(from.columns, kLoaded);
  gpipe_int stores = countOf(transposes ? from.rows : from.columns, kStored);
  gpipe_int items = transposes ? countOf(stores, kDown) * kDown * countOf(packs, kAcross) * kAcross
                               : from.rows * stores;
  auto *kernel = transposes ? (isGradient ? roundColumns<__NV_E5M2> : roundColumns<__NV_E4M3>)
                            : (isGradient ? roundRows<__NV_E5M2> : roundRows<__NV_E4M3>);
  auto round = loadKernel(kernel, items, stream);
  return [=](const void *matrix, const void *largest, std::byte *copy) {
    round(Buffer{matrix}, source, Buffer{largest}, Buffer{copy}, Buffer{copy + kScaleBytes}, stores,
          items);
  };
}

} // namespace gpipe::runtime::cuda
