// Plans the programs of a fused module, and records the plans in them.

#pragma once

#include "Plan/Planner.h"
#include "Plan/SavedPlan.h"
#include "Support/NodeModules.h"

#include "mlir/IR/BuiltinOps.h"

namespace gpipe {

struct PlanRequest {
  /// Without one, this host.
  std::optional<Cluster> cluster;
  int stages = 1;
  /// Whether to use fewer stages if there are too few kernels.
  bool atMost = false;
  bool forCuda = false, offloadsOptimizer = false;
  /// Samples a step, over all replicas; 0 for one micro-batch each.
  int64_t batch = 0;
  /// For each stage; 0 for its share of its device's.
  int64_t memoryBytes = 0;
  std::string profile;

  /// The rest is for the main program: the one that trains, if there is one.
  std::string schedule = "auto";
  std::optional<Schedule> actions;
  int chunks = 0;
  Recompute recompute = Recompute::Auto;
  /// As `--pin` and `--cut` take them.
  std::vector<std::string> pins, cuts;
  std::optional<SavedPlan> saved;
  /// Pins and cuts may name these too.
  const NodeModules *modules = nullptr;
  /// For all programs. The planner decides whether they are adjacent, unless `saved` says.
  Replicas replicas;
};

/// All methods throw Error.
class ModulePlanner {
public:
  ModulePlanner(mlir::ModuleOp module, PlanRequest request);
  ~ModulePlanner();

  /// Searches plans for the main program, and changes nothing.
  PlanSearch search(double stepToBeat = std::numeric_limits<double>::infinity());

  /// As `findLeanestPlan`, for the program that lacks the most.
  Plan findLeanest(bool onlyIfItFits = false);

  /// Records a plan that fits, and plans the other programs.
  void record(const PlanSearch &search);

  /// By how much a plan from `findLeanest` does not fit, as a sentence without its full stop.
  std::string describeShortfall(const Plan &plan) const;
  /// A sentence about a kernel that no stage could hold even alone, or nothing.
  std::string describeOversizedKernel() const;

  const Ranks &ranks() const;
  int units() const;

private:
  class Implementation;
  std::unique_ptr<Implementation> implementation;
};

/// Throws UsageError for an unknown name.
Recompute parseRecompute(std::string_view name);

} // namespace gpipe
