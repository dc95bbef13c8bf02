#include "gpipe/Partition/Chain.h"

#include <algorithm>
#include <gtest/gtest.h>
#include <random>

namespace gpipe {
namespace {

double bottleneckOf(const Chain &chain, std::vector<size_t> edges) {
  edges.push_back(chain.work.size());
  double slowest = 0;
  for (size_t stage = 0; stage + 1 < edges.size(); ++stage) {
    double load = chain.cutCosts[edges[stage]] + chain.cutCosts[edges[stage + 1]];
    for (size_t unit = edges[stage]; unit < edges[stage + 1]; ++unit)
      load += chain.work[unit];
    slowest = std::max(slowest, load);
  }
  return slowest;
}

double bruteForce(const Chain &chain, size_t stages) {
  double best = std::numeric_limits<double>::infinity();
  // Bit i says that a stage starts at unit i, which the first must.
  for (unsigned bits = 1; bits < 1U << chain.work.size(); bits += 2) {
    std::vector<size_t> starts;
    for (size_t unit = 0; unit < chain.work.size(); ++unit)
      if ((bits >> unit & 1U) != 0)
        starts.push_back(unit);
    if (starts.size() == stages)
      best = std::min(best, bottleneckOf(chain, starts));
  }
  return best;
}

TEST(Chain, MatchesBruteForce) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    size_t units = 1 + random() % 10, stages = 1 + random() % units;
    Chain chain{std::vector<double>(units), std::vector<double>(units + 1)};
    for (size_t unit = 0; unit < units; ++unit) {
      chain.work[unit] = static_cast<double>(random() % 20);
      chain.cutCosts[unit] = unit == 0 ? 0 : static_cast<double>(random() % 12);
    }

    ChainCuts cuts = cutChain(chain, stages);
    ASSERT_EQ(cuts.starts.size(), stages);
    EXPECT_EQ(cuts.starts.front(), 0U);
    EXPECT_EQ(std::ranges::adjacent_find(cuts.starts, std::greater_equal{}), cuts.starts.end());
    EXPECT_EQ(cuts.bottleneck, bottleneckOf(chain, cuts.starts));
    EXPECT_EQ(cuts.bottleneck, bruteForce(chain, stages));
  }
}

TEST(Chain, GivesUpBalanceForACheapCut) {
  EXPECT_EQ(cutChain({{4, 4, 4, 4}, {0, 1, 9, 2, 0}}, 2).starts, (std::vector<size_t>{0, 1}));
}

} // namespace
} // namespace gpipe
