// Works out the fragments that an assignment leads to, without building them.

#pragma once

#include "Plan/Planner.h"

namespace gpipe {

struct Estimate {
  PipelineCosts pipeline;
  /// By kernel, as in `Plan`.
  std::vector<RunKind> runOf;
  std::vector<bool> runsAgain;
  std::vector<std::pair<int, int>> links;

  /// Times are for one micro-batch.
  struct Rank {
    double forwardUs = 0, recomputeUs = 0, sharedUs = 0;
    int64_t accumulatorBytes = 0;
    StepTraffic traffic;
    /// Once a step, and included in the pipeline's updates.
    double collectiveUs = 0;
  };
  std::vector<Rank> ranks;
};

/// Follows what --pipe-recompute, --pipe-partition and --pipe-allocate will do.
Estimate estimatePlan(const KernelGraph &graph, const Ranks &ranks, const Assignment &assignment);

/// Each rank's peak if its chunks hold `inFlight` micro-batches. It is quicker than a simulation,
/// and moves with it.
std::vector<int64_t> estimatePeaks(const PipelineCosts &costs, const std::vector<int> &placement,
                                   const std::vector<double> &inFlight);

} // namespace gpipe
