// Joins kernels that the walk from readers to producers has left apart.

#pragma once

#include "Fusion/Clusters.h"

namespace gpipe {

/// A kernel moves up into the last one that it waits for. The two gradients of a gated activation
/// thus share a kernel, though GEMMs stand between them. Partial sums also join a kernel that only
/// reads what they read. `mayShare` has the last word on two clusters, the earlier first.
std::vector<OpCluster>
mergeClusters(std::vector<OpCluster> clusters,
              llvm::function_ref<bool(const OpCluster &, const OpCluster &)> mayShare);

} // namespace gpipe
