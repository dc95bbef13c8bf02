// What PyTorch's newer exporter records of the graph that it translated.

#pragma once

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringMap.h"

#include <onnx/onnx_pb.h>

namespace gpipe {

/// A parameter or a buffer of the exported module.
struct ModuleTensor {
  std::string name;
  /// "PARAMETER" or "BUFFER".
  std::string kind;
};

/// By the names that calls have for them, such as "p_fc_weight".
llvm::StringMap<ModuleTensor> moduleTensors(const onnx::GraphProto &graph);

/// The call of an ATen op that a node is part of. All is empty if there is no record.
struct FxCall {
  explicit FxCall(const onnx::NodeProto &node);

  std::string name, target;
  /// The names of the other calls and tensors among its arguments, in order.
  llvm::SmallVector<std::string> arguments;
};

/// For each node, the inputs that the module had detached. The optimiser removes the node of a
/// `detach`, but its readers' records still name it. Throws `Error` if they leave open which input
/// that was.
using DetachedInputs = llvm::DenseMap<const onnx::NodeProto *, llvm::SmallVector<int, 1>>;
DetachedInputs findDetachedInputs(const onnx::GraphProto &graph);

} // namespace gpipe
