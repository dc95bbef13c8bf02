// Turns a cluster of `nn` ops into a `pipe.kernel`.

#pragma once

#include "Fusion/Clusters.h"
#include "pipe/Pipe.h"

namespace gpipe {

/// A routine that is in no module yet, and the model's tensors that are its buffers.
struct BuiltRoutine {
  mlir::OwningOpRef<mlir::Operation *> routine;
  llvm::SmallVector<mlir::Value> inputs, results;
};

/// The kernel is named after what it computes, so the name need not be unique.
BuiltRoutine buildKernel(const OpCluster &cluster);

} // namespace gpipe
