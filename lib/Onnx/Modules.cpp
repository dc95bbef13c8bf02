#include "Onnx/Modules.h"

#include "Onnx/GpipeDomain.h"
#include "Onnx/OnnxFile.h"

#include "llvm/ADT/StringExtras.h"

namespace gpipe {

/// `scopes` is a Python list, of the enclosing modules and then the op's own name:
/// `['', 'layers.0', 'layers.0.mlp', 'silu']`.
static llvm::StringRef innermostModule(llvm::StringRef scopes) {
  llvm::SmallVector<llvm::StringRef> names;
  scopes.consume_front("['");
  scopes.split(names, "', '");
  return names.size() > 1 ? names[names.size() - 2] : "";
}

NodeModules recordedModules(const OnnxFile &file) {
  NodeModules modules;
  for (const onnx::NodeProto &node : file.model().graph().node()) {
    std::string module = metadataOf(node, "gpipe.module");
    if (module.empty())
      module = innermostModule(metadataOf(node, "pkg.torch.onnx.name_scopes"));
    if (!module.empty())
      modules.try_emplace(nameOf(node), module);
  }
  return modules;
}

std::unordered_set<std::string> nodeNamesOf(const OnnxFile &file) {
  std::unordered_set<std::string> names;
  for (const onnx::NodeProto &node : file.model().graph().node())
    names.insert(nameOf(node));
  return names;
}

} // namespace gpipe
