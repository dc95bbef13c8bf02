#include "gpipe/Schedule/Schedule.h"

#include <gtest/gtest.h>

namespace gpipe {
namespace {

constexpr double kForward = 1, kBackward = 2;

PipelineTimes evenChain(int ranks) {
  PipelineTimes times;
  times.durations.assign(ranks, {kForward, kBackward, 0});
  for (int rank = 1; rank < ranks; ++rank) {
    times.dependencies.push_back({rank - 1, RunKind::Forward, rank, RunKind::Forward, 0});
    times.dependencies.push_back({rank, RunKind::Backward, rank - 1, RunKind::Backward, 0});
  }
  return times;
}

int mostInFlight(const std::vector<StageRun> &order) {
  int inFlight = 0, most = 0;
  for (StageRun run : order) {
    inFlight += (run.kind == RunKind::Forward) - (run.kind == RunKind::Backward);
    most = std::max(most, inFlight);
  }
  return most;
}

TEST(Schedule, MeetsTheClosedForms) {
  for (std::string_view name : {"gpipe", "1f1b"})
    for (int ranks = 1; ranks <= 6; ++ranks)
      for (int microBatches = 1; microBatches <= 9; ++microBatches) {
        RankOrders orders = buildSchedule(name, ranks, microBatches).value();
        EXPECT_EQ(simulate(orders, evenChain(ranks)).value().front().back(),
                  (microBatches + ranks - 1) * (kForward + kBackward));
        for (int rank = 0; rank < ranks; ++rank)
          EXPECT_EQ(mostInFlight(orders[rank]),
                    name == "gpipe" ? microBatches : std::min(ranks - rank, microBatches));
      }
}

TEST(Schedule, LatencyDelaysEachHop) {
  PipelineTimes times = evenChain(3);
  for (PipelineTimes::Dependency &dependency : times.dependencies)
    dependency.latency = 10;
  EXPECT_EQ(simulate(buildSchedule("1f1b", 3, 1).value(), times).value().front().back(),
            9 + 4 * 10);
}

TEST(Schedule, ADeadlockIsFound) {
  RankOrders orders = buildSchedule("gpipe", 2, 2).value();
  std::swap(orders[0][1], orders[0][2]); // Rank 0 now waits for a gradient before it sends more.
  EXPECT_FALSE(simulate(orders, evenChain(2)));
}

} // namespace
} // namespace gpipe
