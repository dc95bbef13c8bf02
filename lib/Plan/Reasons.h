// Says why the planner chose as it did.

#pragma once

#include "Plan/Planner.h"

namespace gpipe {

/// A sentence for each choice that had a rival: the mesh, the schedule, the micro-batch
/// and recomputation.
std::vector<std::string> explainChoice(const PlanSearch &search, int64_t microBatchSize);

/// Why a stage's replicas are neighbours, or a replica's stages.
std::string explainMapping(bool adjacent, double stepUs, double otherwiseUs);

/// Which links the axes that split ops have, or nothing if there is none or only one host.
std::string explainLinks(const Ranks &ranks);

} // namespace gpipe
