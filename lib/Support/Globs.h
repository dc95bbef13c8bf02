// How the globs of a command line match a model's names.

#pragma once

#include "Support/NodeModules.h"

#include "llvm/ADT/StringRef.h"

#include <algorithm>
#include <fnmatch.h>

namespace gpipe {

/// A name matches itself, even if it has brackets.
inline bool matchesGlob(const std::string &glob, llvm::StringRef name) {
  return name == glob || fnmatch(glob.c_str(), name.str().c_str(), 0) == 0;
}

/// Whether `glob` matches the node, its module, or a module around that.
inline bool matchesNode(const std::string &glob, llvm::StringRef node, const NodeModules &modules) {
  if (auto module = modules.find(node.str()); module != modules.end())
    for (llvm::StringRef path = module->second; !path.empty();
         path = path.contains('.') ? path.rsplit('.').first : "")
      if (matchesGlob(glob, path))
        return true;
  return matchesGlob(glob, node);
}

/// An exporter that transposes a layer's weight calls it "val_7" or "onnx::MatMul_7". This is
/// whether `glob` matches the name that it had before, going by the module of the `node` that reads
/// it.
inline bool matchesFormerName(const std::string &glob, llvm::StringRef weight, llvm::StringRef node,
                              const NodeModules &modules) {
  auto recorded = modules.find(node.str());
  if (weight.contains('.') || (recorded == modules.end() && !node.starts_with('/')))
    return false;
  std::string module =
      recorded != modules.end() ? recorded->second : node.rsplit('/').first.ltrim('/').str();
  std::ranges::replace(module, '/', '.');
  return !module.empty() && matchesGlob(glob, module + ".weight");
}

} // namespace gpipe
