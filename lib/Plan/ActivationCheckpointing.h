// Activation checkpointing: chooses the values that the backward pass computes again.

#pragma once

#include "Plan/Planner.h"

namespace gpipe {

/// Everything, as torchgpipe does: a chunk keeps only what it received. Under `ExceptLast` it also
/// keeps what it sends on, whose address cannot depend on the micro-batch.
std::vector<bool> recomputeAll(const KernelGraph &graph, const Assignment &assignment);

/// The values that are cheapest to compute again, until `estimatePeaks` is within each rank's
/// budget. A rank that cannot get there gets as low as it can.
std::vector<bool> recomputeUntilWithin(const KernelGraph &graph, const Ranks &ranks,
                                       const Assignment &assignment,
                                       const std::vector<double> &inFlight,
                                       const std::vector<int64_t> &budgets);

} // namespace gpipe
