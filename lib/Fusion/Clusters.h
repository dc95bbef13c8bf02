// Chooses which ops share a launch.

#pragma once

#include "Views/Layout.h"

namespace gpipe {

/// The ops of one launch: a fused kernel, a library call with its accumulation, or an output.
struct OpCluster {
  /// Each comes after those that it reads.
  llvm::SmallVector<mlir::Operation *> ops;
  /// Each op runs either at every point of the space, or once for each row.
  Space space;
  int64_t rowLength = 1;
  /// Those of its partial sums, if it has any.
  int64_t columns = 0;
};

/// Bounds the registers, the arguments and the compile time of one kernel.
inline constexpr size_t kMostOpsInKernel = 96;

/// Refines `space` by every index map that `op` uses.
bool refineByReads(Space &space, mlir::Operation *op);

/// Whether a kernel with rows of this length can have partial sums of so many columns.
bool canSumColumns(int64_t columns, int64_t rowLength);

/// Whether `operand` loads an element of its own at each of so many points.
bool isLargeInput(mlir::Value operand, int64_t points);

/// The tensors that a kernel loads so.
llvm::DenseSet<mlir::Value> largeInputsOf(const OpCluster &cluster);

/// Whether an op is in no cluster, since each kernel that reads it computes it again. These are the
/// optimizer's scalars, which would each take a launch.
bool isRepeatedInKernels(mlir::Operation *op);

/// How many times an op's scalar form runs.
int64_t domainOf(mlir::Operation *op);

/// Covers every op but sources and views. A cluster comes after those that it reads, and those of a
/// loop stand side by side. With `perNode`, ops share one only if they stem from the same node of
/// the model.
std::vector<OpCluster> findClusters(nn::ModelOp model, bool perNode);

} // namespace gpipe
