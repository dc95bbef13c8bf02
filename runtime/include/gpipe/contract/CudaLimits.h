// The shapes at which the CUDA runtime takes another path. The cost model and the workspace follow.

#pragma once

#include <algorithm>
#include <cstdint>

namespace gpipe::runtime::cuda {

/// Whether a GEMM with unaligned rows is large enough to run on padded copies. Each copied element
/// takes part in at least as many products as the shortest side is long.
constexpr bool isWorthPadding(int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kShortestSide = 256, kFewestProducts = int64_t{1} << 30U;
  return std::min({m, n, k}) >= kShortestSide && m * n * k >= kFewestProducts;
}

/// cuDNN loads 16 bytes at once.
inline constexpr int64_t kAttentionVector = 8;

struct AttentionShape {
  int64_t queries, keys, depth, valueDepth;
  bool causal, biased, trains;
};

/// Null if cuDNN's fused kernels may take it.
constexpr const char *whyNotFused(const AttentionShape &a) {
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
