// The order in which a fragment's launches hide its collectives.

#include "Schedule/Overlap.h"

#include <gmock/gmock.h>

namespace gpipe {
namespace {

using Item = OverlapItem;
using testing::ElementsAre;

TEST(Overlap, AWeightsGradientWaitsForACollectiveToHide) {
  std::vector<OverlapItem> items{{Item::Compute},
                                 {Item::Accumulation, {0}, 1},
                                 {Item::Compute, {0}},
                                 {Item::Collective, {2}},
                                 {Item::Compute, {3}}};
  EXPECT_THAT(orderForOverlap(items), ElementsAre(0, 2, 3, 1, 4));
  EXPECT_THAT(exposedTimes(items, {1, 3, 1, 5, 1}), ElementsAre(0, 0, 0, 2, 0));
}

TEST(Overlap, OnlyTheFirstGatherOfWeightsShows) {
  std::vector<OverlapItem> items;
  std::vector<double> times, expected;
  for (int layer = 0; layer < 10; ++layer) {
    items.insert(items.end(), {{Item::Gather}, {Item::Compute, {2 * layer}}});
    times.insert(times.end(), {2, 3});
    expected.insert(expected.end(), {layer == 0 ? 2.0 : 0, 0});
  }
  EXPECT_EQ(exposedTimes(items, times), expected);
  // The last weights are not held while the first layer runs.
  std::vector<int> order = orderForOverlap(items);
  EXPECT_GT(std::ranges::find(order, 18), std::ranges::find(order, 1));
}

} // namespace
} // namespace gpipe
