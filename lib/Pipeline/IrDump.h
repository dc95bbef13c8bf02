// Writes the IR after each pass, for `--dump-ir`.

#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

#include <filesystem>

namespace gpipe {

/// Its files are numbered. Each after the first starts with the command that makes it from the one
/// before, as a comment.
class IrDump {
public:
  /// Removes the files of an earlier dump, and no others.
  explicit IrDump(std::filesystem::path folder);

  /// `name` is that of the pass that has just run, and `options` its own.
  void add(mlir::ModuleOp module, llvm::StringRef name, llvm::StringRef options = "");
  void add(mlir::ModuleOp module, mlir::Pass &pass);

private:
  std::filesystem::path folder;
  std::string latest;
  int count = 0;
};

} // namespace gpipe
