// Watches the types that the file computes in, since the IR has only stand-ins for most of them.

#pragma once

#include "Import/Node.h"

#include <set>

namespace gpipe {

class DeclaredTypes {
public:
  /// Sees each op as it is created.
  void noteOp(mlir::Operation *op);
  /// Sees a node that a handler has imported. Throws `Error` if a stand-in would be wrong.
  void noteNode(const onnx::NodeProto &node, llvm::StringRef name,
                llvm::ArrayRef<GraphValue> inputs, llvm::MutableArrayRef<GraphValue> outputs);
  void noteInput(ElementType element) { readsDoubles |= element == ElementType{'f', 8}; }
  void noteOutput(llvm::StringRef name, const GraphValue &value);

  /// Sets `kOwnPrecision` and `kFloat64`.
  void record(mlir::ModuleOp module) const;

private:
  bool varies(mlir::Value tensor) const;
  bool holdsVaryingDoubles(const GraphValue &value) const;
  void noteUnsigned(const onnx::NodeProto &node, llvm::ArrayRef<GraphValue> inputs,
                    llvm::MutableArrayRef<GraphValue> outputs) const;

  /// What follows from the data or from trained weights.
  llvm::DenseSet<mlir::Value> varying;
  /// The GEMMs of the node that is being imported, and whether any of them reads a weight.
  bool hasGemm = false, hasLayer = false;
  std::set<std::string> gemmPrecisions, layerPrecisions;
  std::string float64;
  bool readsDoubles = false;
};

} // namespace gpipe
