// Poses the choice of cuts to the partitioner.

#pragma once

#include "Plan/Planner.h"
#include "Plan/VocabularyUnits.h"
#include "Solver/Checker.h"
#include "Solver/Solver.h"

namespace gpipe {

class Cutter {
public:
  Cutter(const KernelGraph &graph, const Ranks &ranks, int microBatches,
         const PlanConstraints &constraints);

  /// How a schedule and a way to recompute load the ranks.
  struct Demands {
    /// By chunk.
    std::vector<double> inFlight;
    /// By rank: the share of the forward time that is spent again.
    std::vector<double> recomputed;
    /// The shares of a unit's activations that are held for each micro-batch in flight, and once.
    double heldEach = 0, heldOnce = 0;
  };

  /// With no regard for memory, or for the user's pins.
  PartitionProblem unconstrained(const std::vector<int> &all) const;
  /// With no regard for memory.
  PartitionProblem forTime(const std::vector<int> &placement) const;
  PartitionProblem forTimeWithin(const std::vector<int> &placement, const Demands &demands) const;
  /// Its loads are the shares of `room`, which is by rank, that the ranks fill.
  PartitionProblem forMemory(const std::vector<int> &placement, const Demands &demands,
                             const std::vector<double> &room) const;

  /// Those of the body.
  int unitsToCut() const { return static_cast<int>(body.size()); }

  /// A problem has only the body, and these have a chunk for every unit.
  std::optional<Partition> solve(const PartitionProblem &problem) const;
  PartitionCheck check(const PartitionProblem &problem, const std::vector<int> &chunkOf) const;

private:
  void leaveOutVocabulary();
  void addValue(int number);
  void addRepeatedWork();

  const KernelGraph &graph;
  const Ranks &ranks;
  const PlanConstraints &constraints;
  int microBatches;
  std::vector<UnitRole> roles;
  /// The unit of each node.
  std::vector<int> body;
  /// With times by kind of device, and all activations held.
  CostGraph units;
  std::vector<std::vector<double>> forwardTimes;
};

} // namespace gpipe
