#include "Support/Offsets.h"

#include <gtest/gtest.h>
#include <random>
#include <utility>

namespace gpipe {
namespace {

TEST(Offsets, BlocksThatLiveTogetherNeverOverlap) {
  std::mt19937 random(1);
  auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Lifetime> blocks(below(40));
    for (Lifetime &block : blocks) {
      int64_t first = below(30);
      block = {1 + below(3000), first, first + below(8)};
    }

    Offsets placed = assignOffsets(blocks);
    for (int64_t time = 0; time < 40; ++time) {
      std::vector<bool> taken(placed.bytes);
      for (size_t i = 0; i < blocks.size(); ++i) {
        if (time < blocks[i].first || time > blocks[i].last)
          continue;
        ASSERT_EQ(placed.offsets[i] % kBufferAlignment, 0);
        ASSERT_LE(placed.offsets[i] + blocks[i].bytes, placed.bytes);
        for (int64_t byte = 0; byte < blocks[i].bytes; ++byte) {
          ASSERT_FALSE(taken[placed.offsets[i] + byte]);
          taken[placed.offsets[i] + byte] = true;
        }
      }
    }
  }
}

TEST(Offsets, ABlockTakesOnlyIdleBytesOfItsOwners) {
  std::mt19937 random(2);
  auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  int fitted = 0;
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Lifetime> blocks(below(20)), owners(below(10));
    for (Lifetime &block : blocks) {
      int64_t first = below(30);
      block = {1 + below(3000), first, first + below(8)};
    }
    std::vector<std::pair<int64_t, Lifetime>> taken;
    int64_t room = 0;
    for (Lifetime &owner : owners) {
      int64_t time = below(40);
      owner = {1 + below(5000), trial % 2 == 0 ? 0 : time, trial % 2 == 0 ? time : 40};
      taken.emplace_back(std::exchange(room, room + alignBuffer(owner.bytes)), owner);
    }

    std::vector<std::optional<int64_t>> offsets = fitWhereIdle(blocks, owners);
    for (size_t i = 0; i < blocks.size(); ++i) {
      int64_t start = offsets[i].value_or(-1), end = start + blocks[i].bytes;
      if (start < 0)
        continue;
      ASSERT_LE(end, room);
      for (auto [offset, other] : taken)
        ASSERT_TRUE(end <= offset || offset + other.bytes <= start ||
                    blocks[i].last < other.first || other.last < blocks[i].first);
      taken.emplace_back(start, blocks[i]);
      ++fitted;
    }
  }
  EXPECT_GT(fitted, 300);
}

TEST(Offsets, ASmallBlockOutOfTurnDoesNotSplitTheStack) {
  std::vector<Lifetime> layers{{1024, 1, 30}, {1024, 2, 20}, {1024, 3, 10}};
  for (Lifetime stray : {Lifetime{8, 0, 5}, Lifetime{8, 4, 40}}) {
    std::vector<Lifetime> blocks = layers;
    blocks.push_back(stray);
    EXPECT_EQ(innermostFirst(blocks), (std::vector<size_t>{2, 1, 0, 3}));
  }
}

TEST(Offsets, AChainOfOpsNeedsTwoBuffers) {
  EXPECT_EQ(assignOffsets({{1024, 0, 1}, {1024, 1, 2}, {1024, 2, 3}, {1024, 3, 4}}).bytes, 2048);
}

} // namespace
} // namespace gpipe
