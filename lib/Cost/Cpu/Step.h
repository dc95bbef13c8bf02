// From a simulated schedule to a real step: what ranks that share a host do to each other.

#pragma once

#include "Cost/Devices/Cluster.h"

namespace gpipe {

/// The cores and memory of one host's CPU, divided anew among exactly `ranks` devices, as the
/// runtime will. Any other cluster stays as it is.
Cluster forRanks(const Cluster &cluster, int ranks);

/// Over a step.
struct RankLoad {
  double busyUs = 0;
  /// The part of that in launches that are `LaunchTimes::isShared`.
  double matmulUs = 0;
  /// The accumulators, which the runtime clears before each step.
  double accumulatorBytes = 0;
};

/// `simulatedUs` is the step if each rank had a device to itself and worked alone. Rank `r` is on
/// device `r % cluster.size()`. The result is never below half of the mean `busyUs`.
double predictStepUs(const Cluster &cluster, double simulatedUs, std::span<const RankLoad> ranks);

/// The same for a batch of inference, which starts while the one before it drains. On one CPU it is
/// the mean of a short stream, so that a lone batch still counts. Elsewhere it is a lone batch.
double predictBatchUs(const Cluster &cluster, double simulatedUs, std::span<const RankLoad> ranks);

} // namespace gpipe
