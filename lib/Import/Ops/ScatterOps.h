// Scattering, for the ops of other families that end in it.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// Where updates go, among the rows of a matrix.
struct Targets {
  /// They may repeat along their last axis alone.
  mlir::Value indices;
  int64_t rows;
};

/// Replaces rows of `table`. `updates` has a row for each target, and the last for a target wins.
mlir::Value overwriteRows(nn::Builder &b, mlir::Value table, const Targets &targets,
                          mlir::Value updates);

} // namespace gpipe
