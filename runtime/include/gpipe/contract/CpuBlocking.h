// How the hand-written kernels cut their work into blocks, and when they run. The compiler reads
// this too, for their workspace and their cost. The functions are static for the sake of `simd`.

#pragma once

#include "gpipe/program.h"

#include <bit>
#include <cstdint>

namespace gpipe::runtime::cpu {

/// The floats in a cache line, and in the widest vector.
inline constexpr gpipe_int kLine = 16;

/// With fewer elements than these, waking a team or a waiting rank costs more than it saves.
inline constexpr gpipe_int kParallelFrom = 16 << 10, kHalvedFrom = 256 << 10;

static constexpr gpipe_int countOf(gpipe_int size, gpipe_int piece) {
  return (size + piece - 1) / piece;
}

/// A GEMM takes a strip of rows from `a`, and a packed block of this many floats from
/// `b`.
inline constexpr gpipe_int kStrip = 48, kSummed = 384, kPacked = 96 << 10;
inline constexpr gpipe_int kMatmulScratchFloats = kStrip * kSummed + kPacked;

/// Rows that lie a multiple of 2 KiB apart share a few cache sets, which costs a third of the
/// speed. oneDNN copies such a matrix by itself only if the distance is a power of two.
static constexpr bool gainsFromPacking(const gpipe_matmul &p) {
  constexpr gpipe_int kAliasingElements = 512, kFewestRows = 64, kMostElements = 8 << 20;
  return !p.b_transposed && p.b_leading % kAliasingElements == 0 &&
         !std::has_single_bit(static_cast<uint64_t>(p.b_leading)) && p.m >= kFewestRows &&
         p.k * p.n <= kMostElements;
}

/// A block of attention's scores.
inline constexpr gpipe_int kQueries = 64, kKeys = 96;

/// For one thread: a head's keys and values, a block's queries and outputs in two layouts, and its
/// scores. The gradient has a second of each. One more block has the bias or the scores' slopes.
static constexpr gpipe_int attentionScratchFloats(gpipe_int keys, gpipe_int depth,
                                                  gpipe_int valueDepth, bool isGradient) {
  gpipe_int row = (countOf(depth, kLine) + countOf(valueDepth, kLine)) * kLine;
  return (isGradient ? 2 : 1) * ((keys + 2 * kQueries) * row + kKeys * kQueries) + kKeys * kQueries;
}

/// Winograd's method turns a tile of 4 by 4 outputs into 36 products.
inline constexpr gpipe_int kTileSide = 4, kPlanes = 36;
/// A block of one plane's GEMM: tiles, the channels of the result, and those that are summed.
inline constexpr gpipe_int kTiles = 36, kWide = 64, kDeep = 32;

static constexpr gpipe_int tilesOf(gpipe_int height, gpipe_int width) {
  return countOf(height, kTileSide) * countOf(width, kTileSide);
}

/// It rounds a few times worse than a direct sum, so small convolutions, which gain little, keep
/// that.
static constexpr bool suitsWinograd(const gpipe_window &w) {
  constexpr gpipe_int kFewestProducts = 24 << 20;
  for (int axis = 1; axis < 3; ++axis)
    if (w.size[axis] != 3 || w.strides[axis] != 1 || w.dilations[axis] != 1 || w.padding[axis] > 2)
      return false;
  gpipe_int pixels = w.output[1] * w.output[2];
  return w.spatial_axes == 2 && w.groups == 1 && w.input_channels % kLine == 0 &&
         w.output_channels % kLine == 0 &&
         kPlanes * tilesOf(w.output[1], w.output[2]) <= 4 * pixels &&
         9 * pixels * w.input_channels * w.output_channels >= kFewestProducts;
}

/// A line between planes keeps them from sharing cache sets.
static constexpr gpipe_int planeFloats(gpipe_int rows, gpipe_int columns) {
  return rows * columns + kLine;
}

/// For one thread, where the transformed image has `channels`.
static constexpr gpipe_int winogradScratchFloats(gpipe_int channels) {
  return kPlanes * (planeFloats(kTiles, channels) + planeFloats(kTiles, kWide) +
                    planeFloats(kWide, kWide)) +
         9 * kDeep * kWide;
}

} // namespace gpipe::runtime::cpu
