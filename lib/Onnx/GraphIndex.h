// Who writes and who reads each name of an ONNX graph, its subgraphs included.

#pragma once

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringMap.h"

#include <onnx/onnx_pb.h>

namespace gpipe {

/// Input number `index` of `node`.
struct NodeInput {
  const onnx::NodeProto *node;
  int index;
};

bool isOneOf(const onnx::NodeProto *node, std::initializer_list<llvm::StringRef> ops);

/// Whether an output beyond the first has a name.
bool hasFurtherOutputs(const onnx::NodeProto &node);

/// "" if the node lacks it.
inline llvm::StringRef inputOf(const onnx::NodeProto *node, int index) {
  return index < node->input_size() ? llvm::StringRef(node->input(index)) : "";
}

int64_t integerAttribute(const onnx::NodeProto &node, llvm::StringRef name, int64_t fallback);

/// The graph need not be valid. Each search is bounded, so it ends on a cycle too.
class GraphIndex {
public:
  explicit GraphIndex(const onnx::GraphProto &graph);

  /// The name whose elements `name` only moves, picks from or casts. That may be itself.
  llvm::StringRef source(llvm::StringRef name) const;
  /// The node that computes `source(name)`, or null.
  const onnx::NodeProto *producer(llvm::StringRef name) const;
  /// What computes with `name`, or with values whose source it is.
  llvm::SmallVector<NodeInput> readers(llvm::StringRef name) const;
  /// Whether one of `goals` reads `name`, directly or after a few of `steps`.
  bool reaches(llvm::StringRef name, std::initializer_list<llvm::StringRef> steps,
               std::initializer_list<llvm::StringRef> goals) const;

  std::vector<const onnx::NodeProto *> nodes;
  std::vector<const onnx::TensorProto *> initializers;
  llvm::StringMap<llvm::SmallVector<NodeInput, 1>> uses;

private:
  void add(const onnx::GraphProto &graph);
  llvm::SmallVector<NodeInput> search(llvm::StringRef name,
                                      llvm::function_ref<bool(NodeInput)> goesOn) const;

  llvm::StringMap<const onnx::NodeProto *> producers;
};

} // namespace gpipe
