// A module's fused launches, as the host code and the CUDA code both see them.

#pragma once

#include "pipe/Pipe.h"

#include "llvm/ADT/StringMap.h"

namespace gpipe {

/// Launches that run as one, grouped by kernel.
struct FusedLaunch {
  /// Where a group's members find one of their buffers among the fused launch's: member `m` at
  /// `first + m`, or all at `first`.
  struct Argument {
    size_t first;
    bool isShared;
  };
  struct Group {
    pipe::KernelOp kernel;
    int64_t members;
    llvm::SmallVector<Argument> arguments;
  };
  /// A buffer, and the launch and position that it is an argument of.
  struct Buffer {
    mlir::Value value;
    pipe::LaunchOp launch;
    unsigned number;
  };

  FusedLaunch(llvm::ArrayRef<pipe::LaunchOp> launches, mlir::SymbolTable &routines);

  /// Equal for fused launches that can share their code.
  std::string signature() const;

  llvm::SmallVector<Group, 2> groups;
  llvm::SmallVector<Buffer> buffers;
};

/// The launch's inputs, and then its results.
llvm::SmallVector<mlir::Value> buffersOf(pipe::LaunchOp launch);

/// A module's distinct fused launches. In the table of generated kernels, they follow the module's
/// own.
class FusedLaunchTable {
public:
  explicit FusedLaunchTable(mlir::ModuleOp module);

  /// The name and the buffers of the fused launch that `first` starts.
  std::pair<std::string, FusedLaunch> find(pipe::LaunchOp first);
  static std::string nameOf(size_t number) { return "horizontal_" + std::to_string(number); }

  std::vector<FusedLaunch> distinct;

private:
  mlir::SymbolTable routines;
  llvm::StringMap<size_t> numbers;
};

} // namespace gpipe
