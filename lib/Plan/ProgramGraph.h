// Reads a program of launches as a kernel graph.

#pragma once

#include "Plan/KernelGraph.h"
#include "Plan/Ranks.h"
#include "Routines/LaunchTimes.h"

namespace gpipe {

struct ProgramGraph {
  struct Setting {
    /// One of each kind.
    llvm::ArrayRef<Device> devices;
    int microBatches;
    const pipe::TargetInfo &target;
    bool offloadsOptimizer;
    /// The replicas among which optimizer state and updates are divided.
    int optimizerShards = 1;
    /// Where collectives run.
    const Ranks &ranks;
  };

  ProgramGraph(pipe::ProgramOp program, LaunchTimes &times, const Setting &setting);

  /// Each forward launch that depends on the data or on a trained weight starts a unit. A model
  /// that only passes its inputs on still has one.
  static int countUnits(pipe::ProgramOp program);

  /// The model's nodes that a kernel computes part of.
  llvm::SmallVector<llvm::StringRef> nodesOf(int kernel) const {
    return nn::nodeNames(ops[kernel]->getLoc());
  }

  llvm::StringRef name;
  KernelGraph graph;
  /// By buffer: the name of the tensor, if it is a global.
  std::vector<mlir::StringAttr> tensors;
  /// By kernel: a launch, or an output of the forward pass.
  std::vector<mlir::Operation *> ops;
};

} // namespace gpipe
