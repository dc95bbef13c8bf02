#include "GpipeDomain.h"

#include "Node.h"
#include "formats/Error.h"

using namespace mlir;

namespace gpipe {
namespace {

using onnx::NodeProto;

Value stopGradient(Node &node) {
  Value x = node.input(0);
  node.outputs[0].element = node.anyInput(0).element;
  return nn::isFloat(x) ? node.b.make<nn::DetachOp>(x, node.hasInput(1) ? node.input(1) : Value())
                        : x;
}

/// Its inputs are a value and then a seed for each output, and then tensors and their gradients.
Value customGradient(Node &node) {
  SmallVector<Value> all = node.allInputs();
  size_t values = node.outputs.size();
  if (all.size() < 2 * values || all.size() % 2 != 0)
    throw Error("it needs a value and a seed for each output, and a gradient for each other input");
  ValueRange own = ValueRange(all).take_front(2 * values),
             rest = ValueRange(all).drop_front(2 * values);
  auto op = node.b.create<nn::CustomGradientOp>(
      own.take_front(values).getTypes(), own.take_front(values), own.drop_front(values),
      rest.take_front(rest.size() / 2), rest.drop_front(rest.size() / 2));
  for (auto [number, output] : llvm::enumerate(node.outputs))
    output = {.tensor = op.getResult(number), .element = node.anyInput(number).element};
  return {};
}

Value assign(Node &node) {
  Value buffer = node.input(0), value = node.input(1);
  if (!buffer.getDefiningOp<nn::WeightOp>() || buffer.getType() != value.getType())
    throw Error("it needs a stored tensor, and a value of the same type and shape");
  buffer.getDefiningOp<nn::WeightOp>().setRole(nn::WeightRole::Trained);
  node.b.create<nn::AssignOp>(buffer, value);
  return value;
}

} // namespace

void addGpipeHandlers(HandlerTable &table) {
  table.add("gpipe.StopGradient", 1, stopGradient);
  table.add("gpipe.IncomingGradient", 1,
            [](Node &n) { return n.b.make<nn::IncomingGradientOp>(n.floatInput(0)); });
  table.add("gpipe.CustomGradient", 1, customGradient);
  table.add("gpipe.Assign", 1, assign, "In the main graph");
}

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
