// Lets a pass call code that throws.

#pragma once

#include "formats/Error.h"

#include "mlir/IR/Operation.h"

namespace gpipe {

/// Runs `work`. An `Error` from it becomes a diagnostic at `op`, and a failure.
inline mlir::LogicalResult diagnoseErrors(mlir::Operation *op, llvm::function_ref<void()> work) {
  try {
    work();
    return mlir::success();
  } catch (const Error &error) {
    return mlir::emitError(op->getLoc(), error.what());
  }
}

} // namespace gpipe
