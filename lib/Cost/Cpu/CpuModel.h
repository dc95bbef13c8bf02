// What the cost model knows of a CPU, and of a fused kernel on one. CpuCost.h has the model.

#pragma once

#include <vector>

namespace gpipe {

/// What the loops of a fused kernel do in one launch, over all passes. A vector has 16 lanes.
struct CpuLoops {
  /// The pieces into which threads can divide it.
  double items = 0;
  /// Vector operations: simple ones; divisions and roots; exp, log, tanh and erf; and those that
  /// call the C library for each lane.
  double operations = 0, divisions = 0, polynomials = 0, libraryCalls = 0;
  /// Reductions that end by combining a vector's lanes.
  double laneReductions = 0;
  /// Vector loads and stores whose lanes are not neighbours in memory.
  double gathers = 0, scatters = 0;
  /// Those of them whose lanes all fall into one set of the cache.
  double conflicts = 0;
  /// Vector loads and stores that are far from those of the loop's turn before.
  double jumps = 0;

  bool operator==(const CpuLoops &) const = default;
};

/// One rank's part of a host.
struct CpuModel {
  /// The prices for teams of `threads`, while all of the host's cores are busy.
  struct Team {
    int threads = 1;
    /// By `CpuItem`.
    std::vector<double> prices;
    bool operator==(const Team &) const = default;
  };

  /// The host's cores, and the ranks that share them.
  int cores = 1, ranks = 1;
  /// By rising number of threads. Empty unless the host was calibrated.
  std::vector<Team> teams;

  /// Those that the runtime gives a rank by default.
  int threads() const { return cores > ranks ? cores / ranks : 1; }
  bool operator==(const CpuModel &) const = default;
};

} // namespace gpipe
