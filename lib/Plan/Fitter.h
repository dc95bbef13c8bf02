// Makes one schedule, with one way to recompute, fit in memory at the least cost in time.

#pragma once

#include "Plan/Cutter.h"
#include "Plan/Estimate.h"

namespace gpipe {

/// What all candidates are planned for.
struct PlanSetting {
  const KernelGraph &graph;
  const Ranks &ranks;
  int microBatches;
  const PlanConstraints &constraints;
  Cutter cutter{graph, ranks, microBatches, constraints};

  /// Whether weights, gradients and optimizer state alone overfill all the ranks.
  bool stateOverflows() const;
  /// A rank's cap over the largest.
  double shareOf(int rank) const;
  /// The least that the largest cap could be for `plan`, if the others kept their shares.
  double capFor(const Plan &plan) const;
};

class Fitter {
public:
  /// Starts from `cuts`, with nothing recomputed under `Recompute::Auto`.
  Fitter(const PlanSetting &setting, std::string name, ScheduleForm form, Recompute mode,
         std::vector<int> cuts);
  /// The same start for `Recompute::Auto`, from one for `Recompute::Never`.
  Fitter withAutoRecompute() const;

  /// The best so far. If that does not fit, the closest.
  const Plan &plan() const { return best.plan; }

  /// Recomputes values, under `Recompute::Auto`, until the present cuts fit.
  void recomputeToFit();
  /// Looks for cuts that fit, and that even out recomputation.
  void recut();
  /// Makes the fullest rank's peak as low as it can, whatever that costs in time. The result
  /// depends on the ratios of the caps, but not on their size.
  void minimizeMemory();
  /// Takes in the real peaks of `plan()`. If they are over, `recomputeToFit` and `recut` then allow
  /// for that.
  void correct(std::vector<int64_t> peaks);

private:
  struct Trial {
    Plan plan;
    Estimate costs;
  };

  Trial evaluate(std::vector<int> cuts) const;
  Trial withRecomputed(const Trial &trial, std::vector<bool> recomputed) const;
  Trial simulated(Plan plan, Estimate costs) const;
  Trial recomputeFor(Trial trial) const;
  Trial withLeastMemory(std::vector<int> cuts) const;
  void tighten(std::vector<int64_t> &budgets, const Plan &plan,
               const std::vector<int64_t> &estimates) const;
  Cutter::Demands demandsOf(const Trial &trial) const;

  const PlanSetting *setting;
  std::string name;
  ScheduleForm form;
  Recompute mode;
  /// By rank: what measuring has found beyond the simulation.
  std::vector<int64_t> unseen;
  int corrections = 0;
  /// Whether a schedule may hold more micro-batches where the cap allows.
  bool usesRoom = true;
  Trial best;
};

} // namespace gpipe
