#include "gpipe/Memory/Packing.h"

#include <algorithm>
#include <numeric>

namespace gpipe {

Packing pack(const std::vector<Lifetime> &blocks) {
  std::vector<size_t> largestFirst(blocks.size());
  std::iota(largestFirst.begin(), largestFirst.end(), 0);
  std::ranges::stable_sort(largestFirst, std::greater{}, [&](size_t i) { return blocks[i].bytes; });

  Packing packing{std::vector<int64_t>(blocks.size())};
  std::vector<size_t> placedByOffset;
  auto offsetOf = [&](size_t i) { return packing.offsets[i]; };
  for (size_t next : largestFirst) {
    const Lifetime &block = blocks[next];
    int64_t offset = 0;
    for (size_t other : placedByOffset) {
      if (offsetOf(other) >= offset + block.bytes)
        break;
      if (blocks[other].first <= block.last && block.first <= blocks[other].last)
        offset = std::max(offset, offsetOf(other) + alignBuffer(blocks[other].bytes));
    }
    packing.offsets[next] = offset;
    packing.bytes = std::max(packing.bytes, offset + alignBuffer(block.bytes));
    placedByOffset.insert(std::ranges::upper_bound(placedByOffset, offset, {}, offsetOf), next);
  }
  return packing;
}

} // namespace gpipe
