// Made-up pipelines, for the schedules' tests and benchmark.

#pragma once

#include "Schedule/Simulator.h"
#include "Schedule/Transfers.h"

#include <random>

namespace gpipe {

struct ChunkTimes {
  double forward, inputGradient, weightGradient, latency = 0;
};

/// Each chunk holds one byte for a micro-batch until its weight gradient.
inline PipelineCosts evenChain(const ScheduleForm &form, ChunkTimes times) {
  using enum RunKind;
  PipelineCosts costs;
  double backward = times.inputGradient + (form.splitsBackward ? 0 : times.weightGradient);
  for (int chunk = 0; chunk < std::ssize(form.placement); ++chunk) {
    costs.durations.push_back({times.forward, backward, 0, times.weightGradient, 0});
    costs.holdings.push_back({chunk, Forward, WeightGradient, 1});
    if (chunk == 0)
      continue;
    double latency = form.placement[chunk - 1] == form.placement[chunk] ? 0 : times.latency;
    costs.dependencies.push_back({chunk - 1, Forward, chunk, Forward, latency});
    costs.dependencies.push_back({chunk, Backward, chunk - 1, Backward, latency});
  }
  return costs;
}

inline Simulation simulateEven(std::string_view name, int ranks, int microBatches, ChunkTimes times,
                               int chunksARank = 0) {
  ScheduleForm form = formOf(name, ranks, chunksARank);
  PipelineCosts costs = evenChain(form, times);
  return simulate(buildSchedule(name, form, microBatches, costs), costs);
}

/// Uneven times, some of them zero, and a few skips.
inline PipelineCosts randomCosts(const ScheduleForm &form, std::mt19937 &random) {
  using enum RunKind;
  PipelineCosts costs = evenChain(form, {1, 1, 1});
  for (std::array<double, 5> &durations : costs.durations)
    for (double &duration : durations)
      duration = random() % 4 == 0 ? 0 : random() % 100;
  for (PipelineCosts::Dependency &dependency : costs.dependencies)
    dependency.latency = random() % 20;
  int chunks = std::ssize(form.placement);
  for (int skip = 0; skip < 3; ++skip)
    if (int from = random() % chunks, to = random() % chunks; from < to) {
      costs.dependencies.push_back({from, Forward, to, Forward, 50});
      costs.dependencies.push_back({to, Backward, from, Backward, 50});
    }
  return costs;
}

/// A route for each dependency between two ranks, of one tensor that the sender does not keep.
inline std::vector<Route> routesOf(const ScheduleForm &form, const PipelineCosts &costs) {
  std::vector<Route> routes;
  for (auto [from, fromKind, to, toKind, latency] : costs.dependencies) {
    bool isPerStep = toKind == RunKind::Update;
    if (int target = isPerStep ? to : form.placement[to]; target != form.placement[from])
      routes.push_back({{fromKind, from}, target, isPerStep, latency, {{toKind, to}}, {{}}});
  }
  return routes;
}

} // namespace gpipe
