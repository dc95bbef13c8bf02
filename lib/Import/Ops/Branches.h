// Both branches of an If on the data are computed, and a select takes the results of one.

#pragma once

#include "Import/Bounded/Sizes.h"

namespace gpipe {

/// Unless the branch `isTaken`, its ops, those after `last`, report no index and give no gradient.
void confineBranch(mlir::Operation *last, mlir::Value isTaken);

/// Where the two differ in a size, the result is bounded.
GraphValue chooseBetween(Sizes &sizes, mlir::Value condition, const GraphValue &first,
                         const GraphValue &second);

} // namespace gpipe
