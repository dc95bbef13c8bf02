#include "Support/Packing.h"

#include <gtest/gtest.h>
#include <random>

namespace gpipe {
namespace {

TEST(Packing, BlocksThatLiveTogetherNeverOverlap) {
  std::mt19937 random(1);
  auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Lifetime> blocks(below(40));
    for (Lifetime &block : blocks) {
      int64_t first = below(30);
      block = {1 + below(3000), first, first + below(8)};
    }

    Packing packing = pack(blocks);
    for (int64_t time = 0; time < 40; ++time) {
      std::vector<bool> taken(packing.bytes);
      for (size_t i = 0; i < blocks.size(); ++i) {
        if (time < blocks[i].first || time > blocks[i].last)
          continue;
        ASSERT_EQ(packing.offsets[i] % kBufferAlignment, 0);
        ASSERT_LE(packing.offsets[i] + blocks[i].bytes, packing.bytes);
        for (int64_t byte = 0; byte < blocks[i].bytes; ++byte) {
          ASSERT_FALSE(taken[packing.offsets[i] + byte]);
          taken[packing.offsets[i] + byte] = true;
        }
      }
    }
  }
}

TEST(Packing, AChainOfOpsNeedsTwoBuffers) {
  EXPECT_EQ(pack({{1024, 0, 1}, {1024, 1, 2}, {1024, 2, 3}, {1024, 3, 4}}).bytes, 2048);
}

} // namespace
} // namespace gpipe
