// What the collectives that passes launch add to their time.

#pragma once

#include "Plan/KernelGraph.h"
#include "Plan/Ranks.h"
#include "pipe/Pipe.h"

namespace gpipe {

/// Sets the times of those kernels of `graph`. `ops` are by kernel.
void priceCollectives(KernelGraph &graph, llvm::ArrayRef<mlir::Operation *> ops,
                      const mlir::SymbolTable &routines, const Ranks &ranks);

} // namespace gpipe
