// Trades arithmetic for traffic between kernels.

#pragma once

#include "Fusion/Clusters.h"

namespace gpipe {

/// Where a kernel loads a tensor that a few cheap ops give from others, it computes that again, if
/// fewer bytes move then. So the two kernels of a batch norm's gradient store nothing for each
/// other, and find the mask of a ReLU from the input that they read anyway.
void repeatCheapOps(mlir::Block &body, std::vector<OpCluster> &clusters);

} // namespace gpipe
