// What attention's masks mean, and dropout's random words. The functions are static for the sake of
// the CPU's `simd` folder.

#pragma once

#include "gpipe/program.h"

#include <cstdint>

#ifdef __CUDACC__
#define GPIPE_ANYWHERE __host__ __device__
#else
#define GPIPE_ANYWHERE
#endif

namespace gpipe {

/// An entry of a mask up to `kHiding` hides its key: beside any score above `kBlind`, it has a
/// weight of exactly zero. A query with no such score is blind.
inline constexpr float kHiding = -1e9F, kBlind = -1e8F;

GPIPE_ANYWHERE static constexpr bool isCausal(const gpipe_attention &a) {
  return a.ahead == 0 && a.behind >= a.queries - 1;
}

/// Whether some key lies outside some query's band.
GPIPE_ANYWHERE static constexpr bool isBanded(const gpipe_attention &a) {
  return a.ahead < a.keys - 1 || a.behind < a.queries - 1;
}

GPIPE_ANYWHERE static constexpr bool hasRelativeBias(const gpipe_attention &a) {
  return a.bias.position_stride < 0;
}

/// The gradient of the bias is [samples, rows, heads, width].
GPIPE_ANYWHERE static constexpr gpipe_int biasRowsOf(const gpipe_attention &a) {
  return hasRelativeBias(a) ? 1 : a.queries;
}
GPIPE_ANYWHERE static constexpr gpipe_int biasWidthOf(const gpipe_attention &a) {
  return hasRelativeBias(a) ? a.queries + a.keys - 1 : a.keys;
}

/// The rounds of Chris Wellons's triple32, each `(x ^ x >> shift) * factor`. A key is added before
/// each of the first two, which keeps any two streams from being each other's shifted copies.
inline constexpr uint32_t kFirstShift = 17, kSecondShift = 11, kThirdShift = 15;
inline constexpr uint32_t kFirstFactor = 0xed5ad4bb, kSecondFactor = 0xac4c1b51,
                          kThirdFactor = 0x31848bab;
/// Added to both keys for each stream.
inline constexpr uint32_t kStreamStep = 0x9e3779b9;

/// `Words` are unsigned, and may be vectors.
template <typename Words>
GPIPE_ANYWHERE static Words randomWord(Words counter, uint32_t firstKey, Words secondKey) {
  Words x = counter + firstKey;
  x = (x ^ x >> kFirstShift) * kFirstFactor + secondKey;
  x = (x ^ x >> kSecondShift) * kSecondFactor;
  return (x ^ x >> kThirdShift) * kThirdFactor;
}

/// `Integers` are random words as signed numbers, and may be vectors.
template <typename Integers>
GPIPE_ANYWHERE static auto isKept(const gpipe_attention &a, Integers words) {
  return words >= static_cast<int>(a.dropout.threshold);
}

/// Where the random words of one row of attention's weights start.
struct RandomRow {
  /// A counter that wraps around changes the second key.
  [[gnu::always_inline]] GPIPE_ANYWHERE constexpr RandomRow after(uint64_t words) const {
    words += counter;
    return {static_cast<uint32_t>(words), firstKey,
            secondKey + static_cast<uint32_t>(words >> 32U) * kThirdFactor};
  }

  uint32_t counter, firstKey, secondKey;
};

/// As `nn.random` would draw them, until a sample has more weights than a word can count.
GPIPE_ANYWHERE static constexpr RandomRow randomRowOf(const gpipe_attention &a,
                                                      const uint32_t *keys, gpipe_int sample,
                                                      gpipe_int head, gpipe_int query) {
  gpipe_int matrix = sample * a.heads + head;
  auto first = static_cast<uint64_t>((matrix % a.dropout.matrices * a.queries + query) * a.keys);
  const uint32_t *own = keys + 2 * (matrix / a.dropout.matrices);
  uint32_t stream = static_cast<uint32_t>(a.dropout.stream) * kStreamStep;
  return RandomRow{0, own[0] + stream, own[1] + stream}.after(first);
}

} // namespace gpipe
