// The ops of the ONNX domain "gpipe", which redirect gradients and update buffers.

#include "Import/Node.h"

using namespace mlir;

namespace gpipe {
namespace {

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

} // namespace gpipe
