// Turns what the user says of nodes into constraints on units.

#pragma once

#include "Plan/ModulePlanner.h"
#include "Plan/ProgramGraph.h"
#include "Support/NodeModules.h"

namespace gpipe {

/// Applies `--pin` and `--cut`. Throws Error for one that names nothing or contradicts another.
void addPins(const ProgramGraph &program, const CompileOptions &options, mlir::ModuleOp module,
             int ranks, PlanConstraints &constraints);

/// Fixes every unit's chunk as a saved plan has it. Returns notes on where an edit could not be
/// followed to the letter, and throws Error for one that cannot run.
std::vector<std::string> followSavedPlan(const ProgramGraph &program, const SavedPlan &saved,
                                         const std::vector<int> &placement,
                                         PlanConstraints &constraints);

} // namespace gpipe
