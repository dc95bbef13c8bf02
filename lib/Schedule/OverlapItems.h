// Reads launches as the items that `orderForOverlap` takes.

#pragma once

#include "Schedule/Overlap.h"
#include "pipe/Pipe.h"

namespace gpipe {

/// One for each of `ops`, which are in an order in which they can run.
std::vector<OverlapItem> overlapItemsOf(llvm::ArrayRef<mlir::Operation *> ops,
                                        const mlir::SymbolTable &routines);

} // namespace gpipe
