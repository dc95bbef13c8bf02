#include "gpipe/Schedule/Schedule.h"

#include <algorithm>
#include <map>

namespace gpipe {

/// Both schedules run some forward passes to warm up, then alternate, then finish the backward
/// passes. They differ in how many. On three ranks, with four micro-batches:
///
///   gpipe   F0 F1 F2 F3 .. .. .. .. B0 B1 B2 B3     1f1b   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
///           .. F0 F1 F2 F3 .. .. B0 B1 B2 B3               .. F0 F1 .. B0 F2 B1 F3 B2 .. B3
///           .. .. F0 F1 F2 F3 B0 B1 B2 B3                  .. .. F0 B0 F1 B1 F2 B2 F3 B3
///
/// Backward passes always run in the order of the micro-batches, so sums have the same bits.
static std::vector<StageRun> orderWithWarmUp(int warmUp, int microBatches) {
  std::vector<StageRun> order;
  for (int next = 0; next < microBatches + warmUp; ++next) {
    if (next < microBatches)
      order.push_back({RunKind::Forward, next});
    if (next >= warmUp)
      order.push_back({RunKind::Backward, next - warmUp});
  }
  order.push_back({RunKind::Update, microBatches - 1});
  return order;
}

std::optional<RankOrders> buildSchedule(std::string_view name, int ranks, int microBatches) {
  if (name != "gpipe" && name != "1f1b")
    return std::nullopt;
  RankOrders orders;
  for (int rank = 0; rank < ranks; ++rank)
    orders.push_back(
        orderWithWarmUp(name == "gpipe" ? microBatches : ranks - 1 - rank, microBatches));
  return orders;
}

std::optional<std::vector<std::vector<double>>> simulate(const RankOrders &orders,
                                                         const PipelineTimes &times) {
  std::vector<std::vector<PipelineTimes::Dependency>> needs(orders.size());
  for (const PipelineTimes::Dependency &dependency : times.dependencies)
    needs[dependency.toRank].push_back(dependency);

  std::vector<std::vector<double>> ends(orders.size());
  std::map<std::tuple<int, RunKind, int>, double> finished;
  auto advance = [&](int rank) {
    if (ends[rank].size() == orders[rank].size())
      return false;
    StageRun run = orders[rank][ends[rank].size()];
    double start = ends[rank].empty() ? 0 : ends[rank].back();
    for (const PipelineTimes::Dependency &need : needs[rank]) {
      if (need.toKind != run.kind)
        continue;
      auto producer = finished.find({need.fromRank, need.fromKind, run.microBatch});
      if (producer == finished.end())
        return false;
      start = std::max(start, producer->second + need.latency);
    }
    ends[rank].push_back(start + times.durations[rank][static_cast<size_t>(run.kind)]);
    finished[{rank, run.kind, run.microBatch}] = ends[rank].back();
    return true;
  };

  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < std::ssize(orders); ++rank)
      while (advance(rank))
        moved = true;
  }
  if (!std::ranges::equal(ends, orders,
                          [](auto &done, auto &all) { return done.size() == all.size(); }))
    return std::nullopt;
  return ends;
}

} // namespace gpipe
