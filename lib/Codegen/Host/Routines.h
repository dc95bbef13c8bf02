// The runtime's table of routines: a module's kernels and library calls, and then its fused
// launches.

#pragma once

#include "Routines/FusedLaunches.h"

namespace gpipe {

class HostRoutines {
public:
  explicit HostRoutines(mlir::ModuleOp module);

  struct Call {
    std::string name;
    int64_t number;
    llvm::SmallVector<mlir::Value> buffers;
  };
  /// What runs `launch` and those that join it.
  Call callOf(pipe::LaunchOp launch);

  /// Each routine's C identifier, and its `gpipe_routine`.
  std::vector<std::string> names, entries;

private:
  /// What the launches of a kernel or a library call add to any routine that runs them.
  struct Traits {
    std::string key;
    int64_t workspaceBytes = 0;
  };

  /// `members` names the routine of each launch that this one stands for.
  void add(llvm::StringRef name, llvm::StringRef function,
           llvm::ArrayRef<FusedLaunch::Buffer> buffers, llvm::ArrayRef<llvm::StringRef> members);

  mlir::SymbolTable symbols;
  FusedLaunchTable fusedLaunches;
  llvm::StringMap<int64_t> numbers;
  llvm::StringMap<Traits> traits;
};

} // namespace gpipe
