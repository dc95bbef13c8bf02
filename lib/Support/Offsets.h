// Places blocks of memory so that no two that are live together overlap.

#pragma once

#include <cstdint>
#include <vector>

namespace gpipe {

/// What cuBLASLt's heuristics assume of their operands.
inline constexpr int64_t kBufferAlignment = 256;

inline int64_t alignBuffer(int64_t bytes) {
  return (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment;
}

struct Lifetime {
  int64_t bytes;
  /// Both inclusive.
  int64_t first, last;
};

struct Offsets {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

/// Takes the blocks largest first, and puts each in the lowest gap that holds it.
Offsets assignOffsets(const std::vector<Lifetime> &blocks);

} // namespace gpipe
