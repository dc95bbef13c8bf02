// Where a loop keeps one step's values, at the start of its workspace.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

struct LoopScratch {
  explicit LoopScratch(pipe::LoopOp loop);

  /// Of all but the totals, and the arguments that no step changes.
  llvm::DenseMap<mlir::Value, int64_t> offsets;
  int64_t bytes = 0;
};

/// What `launch`, which is in a loop, runs.
pipe::Routine routineInLoop(pipe::LaunchOp launch);

} // namespace gpipe
