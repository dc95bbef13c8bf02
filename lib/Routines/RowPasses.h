// Orders a kernel's body into passes over its row. Both targets' kernels follow this order.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

struct RowPass {
  /// Ops that are the same all along the row, and can run once the earlier passes have.
  llvm::SmallVector<mlir::Operation *> once;
  /// Ops for each element of the row. A value that an earlier pass computed is computed again. A
  /// `pipe.reduce` gathers its input here, and has its result after the pass.
  llvm::SmallVector<mlir::Operation *> each;
};

/// A kernel without a row has one pass, with every op in `once`.
llvm::SmallVector<RowPass, 4> planRowPasses(pipe::KernelOp kernel);

/// Whether more of the kernel's loads are contiguous from one row to the next than along the row,
/// as in a sum of columns.
bool readsAcrossRows(pipe::KernelOp kernel);

} // namespace gpipe
