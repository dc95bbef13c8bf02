// How accumulators are grouped for their collectives. The planner prices the same buckets.

#pragma once

#include <algorithm>
#include <cstdint>

namespace gpipe {

/// Below this a collective is all latency.
inline constexpr int64_t kLeastBucketBytes = int64_t{64} << 10U;

/// The size at which a bucket is full, in a fragment whose accumulators have `totalBytes`.
inline int64_t fullBucketBytes(int64_t totalBytes, int ranks) {
  // The last bucket has no launch left to hide behind, so it should be a small part of its stage's.
  // At the most it has the link's full rate.
  // That takes more as a ring grows, since each of its steps moves one rank's part.
  constexpr int64_t kLeastBuckets = 4, kMostBytes = int64_t{25} << 20U;
  return std::clamp(totalBytes / kLeastBuckets, kLeastBucketBytes,
                    kMostBytes * std::max(ranks / 8, 1));
}

/// The weights of a sharded optimizer come in about so many gathers. The forward pass waits for the
/// first, and is cut into a piece for each.
inline constexpr int kGathers = 8;

} // namespace gpipe
