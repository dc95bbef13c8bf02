#include "Support/Offsets.h"

#include <gtest/gtest.h>
#include <random>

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

TEST(Offsets, AChainOfOpsNeedsTwoBuffers) {
  EXPECT_EQ(assignOffsets({{1024, 0, 1}, {1024, 1, 2}, {1024, 2, 3}, {1024, 3, 4}}).bytes, 2048);
}

} // namespace
} // namespace gpipe
