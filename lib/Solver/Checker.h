// Measures a partition straight from the problem's definition. It shares no logic with the solver.

#pragma once

#include "Solver/Solver.h"

#include <span>
#include <string>

namespace gpipe {

struct PartitionCheck {
  struct Rank {
    /// `load` includes `transferTime`.
    double load = 0, transferTime = 0;
    double bytes = 0;
  };
  std::vector<Rank> ranks;
  double bottleneck = 0;
  /// A constraint that the partition breaks, or empty.
  std::string violation;
};

PartitionCheck checkPartition(const PartitionProblem &problem, std::span<const int> chunkOf);

} // namespace gpipe
