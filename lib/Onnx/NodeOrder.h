// Which of a graph's nodes to import, and in what order.

#pragma once

#include "llvm/ADT/ArrayRef.h"

#include <onnx/onnx_pb.h>

namespace gpipe {

using NodeProtos = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

/// A node without a name goes by that of its first output.
std::string nameOf(const onnx::NodeProto &node);

/// The nodes that `outputs` need, with producers before consumers, and otherwise in the file's
/// order: that is the order of the model's layers, which the planner cuts. Throws on a cycle.
std::vector<const onnx::NodeProto *> sortNodes(const NodeProtos &nodes,
                                               llvm::ArrayRef<std::string> outputs);

} // namespace gpipe
