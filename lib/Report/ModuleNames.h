// Turns the names of nodes into those of the layers that people know.

#pragma once

#include "Support/NodeModules.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

#include <vector>

namespace gpipe {

class ModuleNames {
public:
  /// `chunks` has the nodes of each chunk, in forward order. A node that is not in `recorded`,
  /// which must outlive this, may have a path for a name, such as "/model/layers.3/mlp/Mul".
  ModuleNames(llvm::ArrayRef<std::vector<std::string>> chunks, const NodeModules &recorded);

  /// As in "layers.4 to layers.7.mlp": whole layers, unless a cut goes through one. A chunk
  /// without modules goes by its nodes.
  const std::string &rangeOf(size_t chunk) const { return ranges[chunk]; }

  /// As in "layers.*.mlp.up_proj", or else the node's own name.
  std::string patternOf(llvm::StringRef node) const;

private:
  using Path = std::vector<std::string>;

  /// Without `prefix`. It is empty for a node outside all modules.
  Path pathOf(llvm::StringRef node) const;
  Path findPrefix(llvm::ArrayRef<std::vector<std::string>> chunks) const;
  void describeRanges(llvm::ArrayRef<std::vector<std::string>> chunks);

  const NodeModules &recorded;
  Path prefix;
  std::vector<std::string> ranges;
};

} // namespace gpipe
