// The ONNX domain "gpipe", which says what a PyTorch module does beyond its forward pass.

#pragma once

#include "Onnx/NodeOrder.h"

#include "llvm/ADT/StringSet.h"

namespace gpipe {

inline constexpr const char *kGpipeDomain = "gpipe";

/// Keys of a model's metadata. The first gives its checkpoints' key, and the second says why its
/// batch may be neither split nor padded.
inline constexpr const char *kGraphKeyKey = "gpipe.graph", *kWholeBatchKey = "gpipe.whole_batch";

/// Keys of a stored tensor's metadata: "parameter", "frozen_parameter" or "buffer", and anything
/// if stored files may lack the tensor.
inline constexpr const char *kRoleKey = "gpipe.role", *kOptionalKey = "gpipe.optional";

/// "" if the model, node or tensor has none with that key.
template <typename Proto>
std::string metadataOf(const Proto &proto, llvm::StringRef key) {
  for (const onnx::StringStringEntryProto &entry : proto.metadata_props())
    if (entry.key() == key)
      return entry.value();
  return "";
}

enum class Purpose : uint8_t { Infer, Eval, Train };

inline bool isGpipeOp(const onnx::NodeProto &node, llvm::StringRef op) {
  return node.domain() == kGpipeDomain && node.op_type() == op;
}

/// Whether the graph has other nodes to run for one purpose than for another.
bool dependsOnPurpose(const onnx::GraphProto &graph);

/// A graph's nodes for one purpose. Only those for training keep any op of the domain.
class SpecializedGraph {
public:
  /// Throws `Error` on a malformed node.
  SpecializedGraph(const onnx::GraphProto &graph, Purpose purpose);

  /// Whether that output serves only other purposes.
  bool lacks(llvm::StringRef output) const { return absent.contains(output); }
  /// What these outputs and the updates of buffers need, in order.
  std::vector<const onnx::NodeProto *> nodesFor(std::vector<std::string> outputs) const;

private:
  void add(const onnx::NodeProto &node);
  void passOn(const onnx::NodeProto &node, int input, int output);

  Purpose purpose;
  /// The graph's own, if it has no op of the domain.
  const NodeProtos *nodes;
  NodeProtos specialized;
  std::vector<std::string> updates;
  llvm::StringSet<> absent;
};

} // namespace gpipe
