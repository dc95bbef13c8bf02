#include "Support/Offsets.h"

#include <algorithm>
#include <limits>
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

/// The numbers of the blocks, with the greatest key first.
template <typename Key>
std::vector<size_t> descending(size_t count, Key key) {
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, key);
  return order;
}

/// A block gets no offset if it would reach past its ceiling.
template <typename Ceiling>
std::vector<std::optional<int64_t>> place(const std::vector<Lifetime> &blocks, Ceiling ceilingOf) {
  std::vector<std::optional<int64_t>> offsets(blocks.size());
  std::vector<Lane> lanes;
  auto rangeOf = [](const Lane &lane) { return std::pair(lane.start, lane.end); };
  for (size_t next : descending(blocks.size(), [&](size_t i) { return blocks[i].bytes; })) {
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
    if (range.second > ceilingOf(block))
      continue;
    auto lane = std::ranges::lower_bound(lanes, range, {}, rangeOf);
    if (lane == lanes.end() || rangeOf(*lane) != range)
      lane = lanes.insert(lane, {range.first, range.second});
    lane->add(block);
    offsets[next] = offset;
  }
  return offsets;
}

} // namespace

Offsets assignOffsets(const std::vector<Lifetime> &blocks) {
  Offsets placed;
  auto offsets =
      place(blocks, [](const Lifetime &) { return std::numeric_limits<int64_t>::max(); });
  for (size_t i = 0; i < blocks.size(); ++i) {
    placed.offsets.push_back(offsets[i].value_or(0));
    placed.bytes = std::max(placed.bytes, placed.offsets[i] + alignBuffer(blocks[i].bytes));
  }
  return placed;
}

std::vector<std::optional<int64_t>> fitWhereIdle(const std::vector<Lifetime> &blocks,
                                                 const std::vector<Lifetime> &owners) {
  // Each owner together with those below it, as one block.
  std::vector<Lifetime> stacks;
  for (Lifetime owner : owners) {
    Lifetime below = stacks.empty() ? Lifetime{0, owner.first, owner.last} : stacks.back();
    stacks.push_back({below.bytes + alignBuffer(owner.bytes), std::min(below.first, owner.first),
                      std::max(below.last, owner.last)});
  }
  return place(blocks, [&](const Lifetime &block) {
    auto live = std::ranges::partition_point(stacks, [&](const Lifetime &stack) {
      return stack.last < block.first || stack.first > block.last;
    });
    return live == stacks.begin() ? 0 : std::prev(live)->bytes;
  });
}

std::vector<size_t> innermostFirst(const std::vector<Lifetime> &blocks) {
  // A block goes above all that start later, and above all that end earlier.
  std::vector<int64_t> heights(blocks.size());
  auto stackBy = [&](auto key) {
    int64_t height = 0;
    for (size_t i : descending(blocks.size(), key))
      heights[i] = std::max(heights[i], height += blocks[i].bytes);
  };
  stackBy([&](size_t i) { return std::pair(blocks[i].first, -blocks[i].last); });
  stackBy([&](size_t i) { return std::pair(-blocks[i].last, blocks[i].first); });
  return descending(blocks.size(), [&](size_t i) { return -heights[i]; });
}

} // namespace gpipe
