// Reads the files that the flags name, and settles what follows from them.

#pragma once

#include "Plan/Choices.h"
#include "Plan/SavedPlan.h"
#include "Schedule/Schedule.h"

namespace gpipe {

/// The flags, with the files that they name read.
struct PlanRequest {
  CompileOptions options;
  /// Without one, this host.
  std::optional<Cluster> cluster;
  std::optional<Schedule> actions;
  std::optional<SavedPlan> saved;
  /// Whether any plan that fits will do, however slow.
  bool onlyAsksIfItFits = false;
};

/// One request for each --devices flag, or one for this host. They all have the same batch. A saved
/// plan may list only nodes that the model `hasNode`.
std::vector<PlanRequest> listRequests(const CompileOptions &options, const BatchFacts &batch,
                                      llvm::function_ref<bool(llvm::StringRef)> hasNode);

} // namespace gpipe
