// Moves a transpose past the ops that commute with it.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// Transposes `value`, by transposing the inputs of the ops that only its reader needs. Those ops
/// then run in the reader's order, and can still fuse with it.
mlir::Value transposeAtLeaves(nn::Builder &b, mlir::Value value,
                              llvm::ArrayRef<int64_t> permutation, int depth = 0);

} // namespace gpipe
