// Imports nodes one by one, through the functions, branches and loops that they hold.

#pragma once

#include "Import/Bounded/Sizes.h"
#include "Import/DeclaredTypes.h"
#include "Import/Definitions.h"
#include "Import/StoredTensors.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringMap.h"

namespace gpipe {

/// Names go into JSON, C strings and archives, none of which can hold every sequence of bytes.
llvm::StringRef checkedName(llvm::StringRef name);

/// The names of one graph, branch, iteration or call of a function.
struct Scope {
  Opsets opsets;
  /// A branch or a loop sees the names around it, and a function does not.
  Scope *parent = nullptr;
  bool isMainGraph = false;
  int depth = 0;
  /// What the call gives the function's attributes.
  const std::map<std::string, onnx::AttributeProto> *attributes = nullptr;
  /// The caller's name. The nodes of a library's function go by that alone.
  std::string caller;
  bool hidesNames = false;
  /// An empty entry is an optional input that the call leaves out.
  llvm::StringMap<std::optional<GraphValue>> values;

  /// An empty scope that sees this one's names.
  Scope nested();
  /// What plans and messages call a node of this scope.
  std::string nameFor(const onnx::NodeProto &node) const;
};

/// All methods throw `Error`.
class NodeImporter {
public:
  NodeImporter(nn::ModelOp model, const OnnxFile &file, const StoredTensors &stored,
               llvm::ArrayRef<std::string> bounds);

  void define(Scope &scope, const std::string &name, std::optional<GraphValue> value) const;
  GraphValue lookup(Scope &scope, const std::string &name);
  void import(Scope &scope, const onnx::NodeProto &node);

  nn::Builder b;
  const Definitions definitions;
  DeclaredTypes types;
  Sizes sizes;

private:
  using Values = std::vector<GraphValue>;

  void check(mlir::Operation *op);
  Values apply(Scope &scope, const onnx::NodeProto &node, const std::string &name, Values inputs);
  Values callHandler(const Handler &handler, const onnx::NodeProto &node, const Opsets &opsets,
                     const Values &inputs);
  Values callFunction(Scope inner, const onnx::FunctionProto &function, const onnx::NodeProto &node,
                      const Values &inputs);
  Values importBody(Scope &scope, const NodeProtos &nodes, const std::vector<std::string> &outputs);

  // In ControlFlow.cpp.
  Values takeBranch(Scope inner, const onnx::NodeProto &node, const Values &inputs);
  Values importBranch(Scope inner, const onnx::NodeProto &node, const char *name);
  Values takeBothBranches(Scope &scope, const onnx::NodeProto &node, mlir::Value condition);
  Values importLoop(Scope inner, const onnx::NodeProto &node, const Values &inputs);
  Values importScan(Scope inner, const onnx::NodeProto &node, const Values &inputs);
  /// Without a `number`, it stands for all iterations.
  Values importIteration(Scope &inner, const onnx::NodeProto &node, std::optional<int64_t> number,
                         const Values &arguments);
  Values unrollLoop(Scope &inner, const onnx::NodeProto &node, const Values &inputs, int64_t most);
  bool holds(const onnx::NodeProto &node, const GraphValue &condition);
  void defineInitializers(Scope &scope, const onnx::GraphProto &graph);
  Values importSubgraph(Scope &scope, const onnx::GraphProto &graph);
  void countUnrolledNode();

  const OnnxFile &file;
  const StoredTensors &stored;
  bool isUnrolling = false;
  int64_t unrolledNodes = 0;
  std::string lastDiagnostic;
  mlir::ScopedDiagnosticHandler captureDiagnostics;
};

} // namespace gpipe
