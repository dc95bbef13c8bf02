#include "Plan/Planner.h"
#include "formats/Error.h"

#include <gtest/gtest.h>

namespace gpipe {
namespace {

constexpr int64_t kValueBytes = 1 << 20;

/// A residual network. Each layer's second kernel gives both the sum and its norm, as fusion has
/// it.
KernelGraph residualNetwork(int layers) {
  KernelGraph graph{.units = 2 * layers, .trains = true};
  auto add = [&](RunKind kind, int unit, const std::vector<int> &inputs, int results) {
    int number = static_cast<int>(graph.kernels.size()),
        first = static_cast<int>(graph.buffers.size());
    KernelGraph::Kernel &kernel = graph.kernels.emplace_back(kind, unit, std::vector{10.0}, inputs);
    for (int input : inputs)
      graph.buffers[input].readers.push_back(number);
    for (int result = first; result < first + results; ++result) {
      kernel.results.push_back(result);
      graph.buffers.push_back({.bytes = kValueBytes, .sentBytes = kValueBytes, .producer = number});
    }
    return first;
  };
  graph.buffers.resize(2);
  std::vector<int> sums{0};
  for (int layer = 0; layer < layers; ++layer) {
    int branch = add(RunKind::Forward, 2 * layer, {sums.back() + 1}, 1);
    sums.push_back(add(RunKind::Forward, 2 * layer + 1, {sums.back(), branch}, 2));
  }
  for (int layer = layers - 1, gradient = sums.back(); layer >= 0; --layer)
    gradient = add(RunKind::Backward, 2 * layer, {gradient, sums[layer], sums[layer] + 1}, 1);
  return graph;
}

TEST(Ranks, LeaveRoomForNcclsBuffers) {
  auto reservedMib = [](const std::string &gpu, int count, int stages, int replicas) {
    std::vector<Device> kinds;
    Cluster cluster = parseDevices(concat(count, "x", gpu));
    int64_t cap = placeRanks(cluster, stages, {replicas}, 0, kinds).memory.back();
    return (cluster.device(0).memoryBytes - cap) >> 20U;
  };
  EXPECT_EQ(reservedMib("H100", 1, 1, 1), 0);
  EXPECT_EQ(reservedMib("H100", 2, 2, 1), 32 * 12);
  EXPECT_EQ(reservedMib("H100", 8, 8, 1), 3 * 32 * 12);
  EXPECT_EQ(reservedMib("H100", 4, 2, 2), 4 * 32 * 12);
  EXPECT_EQ(reservedMib("4090", 2, 2, 1), 4 * 12);
}

Ranks oneRankWith(int64_t memory) {
  std::vector<Device> kinds;
  return placeRanks(parseDevices("1xH100"), 1, {}, memory, kinds);
}

std::vector<int64_t> asEstimated(const Plan &plan) { return {plan.estimates[0].peakBytes}; }

TEST(Planner, LeastMemoryGrowsWithTheRootOfTheDepth) {
  Plan plan = findLeanestPlan(residualNetwork(256), oneRankWith(1), 1, {}, asEstimated);
  EXPECT_LT(plan.peakBytes[0], 5 * 16 * kValueBytes);
}

TEST(Planner, FindsAPlanUnderEveryCapThatHoldsTheLeanest) {
  KernelGraph graph = residualNetwork(32);
  int64_t least = findLeanestPlan(graph, oneRankWith(1), 1, {}, asEstimated).peakBytes[0];
  for (int64_t cap = least - 2 * kValueBytes; cap < 4 * least; cap += kValueBytes)
    EXPECT_EQ(searchPlans(graph, oneRankWith(cap), 1, {}, asEstimated).best.fits(), cap >= least)
        << cap;
}

TEST(Planner, TakesNoFailureForAPlanThatDoesNotFit) {
  auto failing = [](const Plan &) -> std::vector<int64_t> { throw Error("a pass is broken"); };
  EXPECT_THROW(searchPlans(residualNetwork(32), oneRankWith(40 * kValueBytes), 1, {}, failing),
               InternalError);
}

TEST(Failures, NeverComeInALibrarysWords) {
  for (const std::string &text :
       {describeFailure(std::bad_optional_access()), describeFailure(std::out_of_range("map::at"))})
    EXPECT_TRUE(text.starts_with("gpipe has met a fault of its own; ")) << text;
  EXPECT_EQ(describeFailure(std::length_error("vector::reserve")), "the host is out of memory");
}

} // namespace
} // namespace gpipe
