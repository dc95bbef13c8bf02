// Finds what defines a node's op: a handler, a function of the model, or one of the ONNX library.

#pragma once

#include "Import/Node.h"
#include "Onnx/NodeOrder.h"

namespace onnx {
class OpSchema;
} // namespace onnx

namespace gpipe {

/// Functions, branches and loops may lie this deep in each other.
inline constexpr int kDeepestNesting = 64;

/// The version of each domain, with "" for the default one.
using Opsets = std::map<std::string, int64_t>;

/// `outer`, with the versions of `imports` in place of its own.
Opsets withImports(Opsets outer,
                   const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto> &imports);

/// At most one member is set, and none for an op that is not supported.
struct Definition {
  const Handler *handler = nullptr;
  const onnx::FunctionProto *local = nullptr;
  const onnx::OpSchema *standard = nullptr;
  /// An If or a Loop.
  bool isControlFlow = false;
};

class Definitions {
public:
  explicit Definitions(const onnx::ModelProto &model);

  Definition find(const onnx::NodeProto &node, const Opsets &opsets) const;

  /// Throws an error that lists every unsupported op of `nodes` and of the functions that they
  /// call. Also refuses functions that call themselves, or expand beyond reason. A branch or a
  /// loop's body is judged only if it runs.
  void checkSupported(llvm::ArrayRef<const onnx::NodeProto *> nodes, const Opsets &opsets) const;

private:
  /// By domain, name and overload.
  std::map<std::array<std::string, 3>, const onnx::FunctionProto *> functions;
};

/// Null for an op that the ONNX library does not know.
const onnx::OpSchema *schemaOf(const onnx::NodeProto &node, const Opsets &opsets);

/// The library's body for `node`, with the defaults of its attributes.
onnx::FunctionProto standardBody(const onnx::OpSchema &schema, const onnx::NodeProto &node,
                                 llvm::ArrayRef<GraphValue> inputs, int64_t opset);

/// As in "Add, opset 21".
std::string describeOp(const onnx::NodeProto &node, const Opsets &opsets);

} // namespace gpipe
