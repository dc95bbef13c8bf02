#include "Support/Offsets.h"

#include <algorithm>
#include <numeric>

namespace gpipe {
namespace {

/// The times at which one range of addresses is taken. Micro-batches reuse a few ranges many times,
/// so there are far fewer lanes than blocks.
struct Lane {
  int64_t start, end;
  /// The last and first time of each block, in order.
  std::vector<std::pair<int64_t, int64_t>> times;

  bool overlaps(const Lifetime &block) const {
    auto next = std::ranges::lower_bound(times, std::pair(block.first, int64_t{-1}));
    return next != times.end() && next->second <= block.last;
  }
  void add(const Lifetime &block) {
    std::pair time(block.last, block.first);
    times.insert(std::ranges::upper_bound(times, time), time);
  }
};

} // namespace

Offsets assignOffsets(const std::vector<Lifetime> &blocks) {
  std::vector<size_t> largestFirst(blocks.size());
  std::iota(largestFirst.begin(), largestFirst.end(), 0);
  std::ranges::stable_sort(largestFirst, std::greater{}, [&](size_t i) { return blocks[i].bytes; });

  Offsets placed{std::vector<int64_t>(blocks.size())};
  std::vector<Lane> lanes;
  auto rangeOf = [](const Lane &lane) { return std::pair(lane.start, lane.end); };
  for (size_t next : largestFirst) {
    const Lifetime &block = blocks[next];
    if (block.bytes == 0)
      break;
    int64_t offset = 0;
    for (const Lane &lane : lanes) {
      if (lane.start >= offset + block.bytes)
        break;
      if (lane.end > offset && lane.overlaps(block))
        offset = lane.end;
    }
    std::pair range(offset, offset + alignBuffer(block.bytes));
    auto lane = std::ranges::lower_bound(lanes, range, {}, rangeOf);
    if (lane == lanes.end() || rangeOf(*lane) != range)
      lane = lanes.insert(lane, {range.first, range.second});
    lane->add(block);
    placed.offsets[next] = offset;
    placed.bytes = std::max(placed.bytes, range.second);
  }
  return placed;
}

} // namespace gpipe
