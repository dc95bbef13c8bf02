#include "Onnx/GpipeDomain.h"

#include "formats/Error.h"

namespace gpipe {

using onnx::NodeProto;

bool dependsOnPurpose(const onnx::GraphProto &graph) {
  return llvm::any_of(graph.node(), [](const NodeProto &node) {
    return node.domain() == kGpipeDomain && node.op_type() != "StopGradient";
  });
}

SpecializedGraph::SpecializedGraph(const onnx::GraphProto &graph, Purpose purpose)
    : purpose(purpose), nodes(&graph.node()) {
  if (llvm::none_of(*nodes, [](const NodeProto &node) { return node.domain() == kGpipeDomain; }))
    return;
  for (const NodeProto &node : graph.node())
    add(node);
  nodes = &specialized;
}

void SpecializedGraph::add(const NodeProto &node) {
  bool trains = purpose == Purpose::Train;
  if (node.domain() == kGpipeDomain && node.output_size() == 0)
    throw Error("node ", quote(node.name()), " (", node.op_type(), ") has no output");
  if (isGpipeOp(node, "ByMode"))
    return passOn(node, trains ? 0 : 1, 0);
  if (isGpipeOp(node, "Loss"))
    return passOn(node, purpose == Purpose::Infer ? node.input_size() : 0, 0);
  if (!trains && (isGpipeOp(node, "StopGradient") || isGpipeOp(node, "CustomGradient"))) {
    for (int number = 0; number < node.output_size(); ++number)
      passOn(node, number, number);
    return;
  }
  if (trains && isGpipeOp(node, "Assign"))
    updates.push_back(node.output(0));
  *specialized.Add() = node;
}

void SpecializedGraph::passOn(const NodeProto &node, int input, int output) {
  if (input >= node.input_size() || node.input(input).empty()) {
    absent.insert(node.output(output));
    return;
  }
  NodeProto &identity = *specialized.Add();
  identity.set_op_type("Identity");
  identity.set_name(output == 0 ? node.name() : concat(node.name(), "/", output));
  identity.add_input(node.input(input));
  identity.add_output(node.output(output));
}

std::vector<const NodeProto *> SpecializedGraph::nodesFor(std::vector<std::string> outputs) const {
  llvm::append_range(outputs, updates);
  return sortNodes(*nodes, outputs);
}

} // namespace gpipe
