// The shapes at which the CUDA runtime takes another path. The cost model and the workspace follow.

#pragma once

#include "gpipe/contract/Alignment.h"
#include "gpipe/contract/Scores.h"
#include <algorithm>
#include <cstdint>

namespace gpipe::runtime::cuda {

/// Whether a GEMM with unaligned rows is large enough to run on padded copies. Each copied element
/// takes part in at least as many products as the shortest side is long.
constexpr bool isWorthPadding(int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kShortestSide = 256, kFewestProducts = int64_t{1} << 30U;
  return std::min({m, n, k}) >= kShortestSide && m * n * k >= kFewestProducts;
}

/// cuDNN's fast convolutions load so many channels at once.
inline constexpr int64_t kChannelUnit = 8;

/// The first compute capability that multiplies 8-bit floats.
inline constexpr int kFp8Capability = 89;
/// Ahead of an operand in 8 bits lies its scale.
inline constexpr int64_t kScaleBytes = 256;
constexpr int64_t roundedDepth(int64_t depth) { return (depth + 15) / 16 * 16; }
constexpr int64_t roundedBytes(int64_t rows, int64_t depth) {
  return kScaleBytes + alignBuffer(rows * roundedDepth(depth));
}

/// A pass of a sort merges so many runs. All but the last write positions to the workspace.
inline constexpr gpipe_int kMergedRuns = 32;
constexpr gpipe_int sortIntegers(const gpipe_row_pass &p) {
  return p.rows * p.length * ((p.length > kMergedRuns) + (p.length > kMergedRuns * kMergedRuns));
}

/// cuDNN loads 16 bytes at once.
inline constexpr int64_t kAttentionVector = 8;

struct AttentionShape {
  int64_t queries, keys, depth, valueDepth;
  bool causal, biased, trains;
  /// Whether it has something that only gpipe's own kernels compute.
  bool isUnusual = false;
};

/// Whether cuDNN needs copies of the operands, with each sample's keys that are not hidden first.
constexpr bool needsStaging(const gpipe_attention &a) {
  return a.masked || a.query_rows > 0 || a.key_rows > 0;
}

/// Whether a score is more than a product that is scaled or hidden by position, leaving aside a
/// bias.
constexpr bool altersScores(const gpipe_attention &a) {
  return a.cap != 0 || a.segmented || a.mask.head_stride != 0;
}

constexpr AttentionShape shapeOf(const gpipe_attention &a) {
  bool isUnusual = (isBanded(a) && !isCausal(a)) || altersScores(a) || a.dropout.matrices > 0 ||
                   a.trains_bias || (a.biased && needsStaging(a));
  return {a.queries,   a.keys,        a.depth,       a.value_depth,
          isCausal(a), a.biased != 0, a.trains != 0, isUnusual};
}

/// The tiles of gpipe's kernels for compute capability 9.0 are 64 or 128 deep, so shallower heads
/// would waste most of them.
constexpr bool hasHopperDepth(int64_t depth, int64_t valueDepth) {
  return std::max(depth, valueDepth) > 32 && std::max(depth, valueDepth) <= 128 &&
         (depth | valueDepth) % kAttentionVector == 0;
}

/// Whether those kernels take it, in 16 bits. They count tiles, and offsets in one, in 32 bits.
constexpr bool suitsHopperKernels(const gpipe_attention &a) {
  constexpr gpipe_int kMostStride = 1 << 24, kMostTiles = 1 << 30;
  gpipe_int offsets = 0, stride = a.heads * std::max(a.depth, a.value_depth);
  for (const gpipe_heads &at : {a.q, a.k, a.v}) {
    offsets |= at.offset | at.sample_stride | at.position_stride | at.head_stride;
    stride = std::max({stride, at.position_stride, -at.position_stride});
  }
  return hasHopperDepth(a.depth, a.value_depth) && !a.biased && !altersScores(a) && a.scale > 0 &&
         offsets % kAttentionVector == 0 && stride < kMostStride &&
         a.samples * a.heads * (std::max(a.queries, a.keys) / 64 + 1) < kMostTiles;
}

/// What is noted of each sample whose mask may be only padding.
inline constexpr gpipe_int kStagedSampleBytes = 16;

/// The side of a tile of scores in gpipe's own kernels.
inline constexpr int kScoreTile = 64;

/// How many diagonals of tiles the scores have.
GPIPE_ANYWHERE constexpr gpipe_int tileDiagonalsOf(const gpipe_attention &a) {
  return (a.queries + kScoreTile - 1) / kScoreTile + (a.keys + kScoreTile - 1) / kScoreTile - 1;
}

/// For their backward pass: a float for each query, and the parts of a relative bias's gradient.
constexpr gpipe_int tiledWorkspaceFloats(const gpipe_attention &a) {
  bool sumsDiagonals = a.trains_bias && hasRelativeBias(a);
  return a.samples * a.heads *
         (a.queries + (sumsDiagonals ? tileDiagonalsOf(a) * 2 * kScoreTile : 0));
}

/// The most that staging takes for one sample's head of keys: each tensor and its gradient in 16
/// bits, and the gradient's sum in float32, at a length that is rounded up to whole blocks.
constexpr gpipe_int stagedBytesOfKeyHead(const gpipe_attention &a) {
  constexpr gpipe_int kForAlignment = 16 << 10;
  gpipe_int rows =
      a.heads / a.key_heads * (a.queries + a.queries / 8 + 8) + a.keys + a.keys / 8 + 8;
  return kForAlignment + rows * ((a.trains ? 8 : 2) * (a.depth + a.value_depth) + 8);
}

/// Null if cuDNN's fused kernels may take it.
constexpr const char *whyNotFused(const AttentionShape &a) {
  if (a.isUnusual)
    return "cuDNN is not given windows, segments, caps, dropout, or a bias that trains or is "
           "masked";
  if (a.depth % kAttentionVector != 0 || a.valueDepth % kAttentionVector != 0 ||
      std::max(a.depth, a.valueDepth) > 256)
    return "cuDNN needs a depth that is a multiple of 8, up to 256";
  if (a.keys == 1 || (a.queries == 1 && (a.causal || a.trains)))
    return "cuDNN needs longer sequences";
  // cuDNN accepts this, and NVIDIA's own code in JAX refuses it.
  if (a.biased && a.trains && (a.queries % 2 != 0 || a.keys % 2 != 0))
    return "cuDNN is not known to train with a bias at odd lengths";
  return nullptr;
}

} // namespace gpipe::runtime::cuda
