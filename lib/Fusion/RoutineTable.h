// The routines of a module.

#pragma once

#include "Fusion/KernelBuilder.h"

#include "pipe/Pipe.h"
#include "llvm/ADT/StringMap.h"

namespace gpipe {

/// Keeps one copy of each distinct routine, at the top of the module.
class RoutineTable {
public:
  explicit RoutineTable(mlir::ModuleOp module)
      : builder(mlir::OpBuilder::atBlockBegin(module.getBody())) {}

  /// Launches a routine on the buffers that `bufferOf` gives for its inputs.
  pipe::LaunchOp launch(mlir::OpBuilder &b, mlir::Location location, nn::Phase phase,
                        BuiltRoutine built, llvm::function_ref<mlir::Value(mlir::Value)> bufferOf);

private:
  mlir::StringAttr intern(mlir::OwningOpRef<mlir::Operation *> routine, mlir::FunctionType buffers);

  mlir::OpBuilder builder;
  llvm::StringMap<mlir::StringAttr> names;
};

/// A kernel or a library call.
BuiltRoutine buildRoutine(const OpCluster &cluster);

} // namespace gpipe
