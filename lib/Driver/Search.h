// Searches replicas and micro-batch sizes for the best plan on one set of devices.

#pragma once

#include "Driver/Model.h"
#include "Plan/ModulePlanner.h"

namespace gpipe {

/// The flags, with the files that they name read.
struct Job {
  CompileOptions options;
  /// Without one, this host.
  std::optional<Cluster> cluster;
  std::optional<Schedule> actions;
  std::optional<SavedPlan> saved;
  /// Whether any plan that fits will do, however slow.
  bool onlyAsksIfItFits = false;
};

/// The best plan at one micro-batch size. If none fits at any, the size is the smallest.
struct Attempt {
  Choices choices;
  mlir::OwningOpRef<mlir::ModuleOp> module;
  std::unique_ptr<ModulePlanner> planner;
  PlanSearch search;

  bool fits() const { return search.best.fits(); }
};

inline constexpr double kAnyStep = std::numeric_limits<double>::infinity();

/// Chooses stages and replicas too, if the flags name devices and no pipeline.
Attempt searchMeshes(Model &model, const Job &job);

/// Its `search` lists the candidates of every size that was tried.
Attempt searchSizes(Model &model, const Job &job);

/// The same, but it gives up, with a plan that does not fit, unless it beats `stepToBeat`.
Attempt searchSizes(Model &model, const Job &job, double stepToBeat);
/// Goes on from an attempt at one size.
Attempt searchOtherSizes(Model &model, const Job &job, Attempt first);

/// Whether the job's micro-batches give the results of a whole batch.
bool splitsFreely(Model &model, const Job &job);

/// Says how much memory an attempt lacks, and which flags would make it fit. Each was tried.
std::string explainNoFit(Model &model, const Job &job, const Attempt &closest);

} // namespace gpipe
