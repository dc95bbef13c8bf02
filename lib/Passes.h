// The compiler's passes. Passes.td describes them, and Pipeline/ puts them in order.

#pragma once

#include "pipe/Pipe.h"

#include "mlir/Pass/Pass.h"

namespace gpipe {

#define GEN_PASS_DECL
#include "gpipe/Passes.h.inc"

using Passes = std::vector<std::unique_ptr<mlir::Pass>>;

} // namespace gpipe
