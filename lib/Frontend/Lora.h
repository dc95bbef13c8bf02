// What `--lora` and its flags ask for: the weights that get adapters, and the adapters' first
// values.

#pragma once

#include "Onnx/Modules.h"
#include "Support/Options.h"
#include "formats/Safetensors.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace gpipe {

class Lora {
public:
  explicit Lora(const CompileOptions &options);

  bool isOn() const { return !flags.globs.empty(); }

  /// Chooses among the weights of an imported module, and returns the pass that adapts them. Throws
  /// if a glob matches none.
  std::unique_ptr<mlir::Pass> passFor(mlir::ModuleOp module, const NodeModules &modules);

  /// The tensors that the pass adds, by name.
  const std::map<std::string, LazyArray> &tensors() const { return added; }

private:
  void addTensor(const std::string &name, std::vector<int64_t> shape, int64_t fanIn);

  LoraOptions flags;
  std::map<std::string, LazyArray> added;
};

} // namespace gpipe
