// How accumulators are grouped for their collectives. The planner prices the same buckets.

#pragma once

#include <algorithm>
#include <cstdint>

namespace gpipe {

/// The size at which a bucket is full, in a fragment whose accumulators have `totalBytes`.
inline int64_t fullBucketBytes(int64_t totalBytes) {
  // The last bucket has no launch left to hide behind, so it should be a small part of its stage's.
  // Below the least size a collective is all latency, and at the most it has the link's full rate.
  constexpr int64_t kLeastBuckets = 4, kLeastBytes = int64_t{64} << 10U,
                    kMostBytes = int64_t{25} << 20U;
  return std::clamp(totalBytes / kLeastBuckets, kLeastBytes, kMostBytes);
}

} // namespace gpipe
