// ONNX ops on sequences, whose lengths and positions are all known at compile time.

#include "Import/Node.h"

using namespace mlir;

namespace gpipe {
namespace {

using Tensors = SmallVector<Value, 0>;

Value give(Node &node, ArrayRef<Value> tensors, std::optional<ElementType> element) {
  node.outputs[0] = {.sequence = Tensors(tensors), .element = element};
  return {};
}

/// Input `index`, which counts from the end if it is negative. Without it, `last`.
int64_t positionIn(Node &node, size_t index, int64_t last) {
  int64_t length = std::ssize(node.sequenceInput(0));
  int64_t position = node.hasInput(index) ? node.knownInteger(index) : last;
  if (position < -length || position > last || last < 0)
    throw Error("position ", position, " is out of range for a sequence of ", length);
  return position < 0 ? position + length : position;
}

Value insert(Node &node) {
  Tensors tensors(node.sequenceInput(0));
  tensors.insert(tensors.begin() + positionIn(node, 2, std::ssize(tensors)), node.input(1));
  return give(node, tensors, node.declaredType(1));
}

Value erase(Node &node) {
  Tensors tensors(node.sequenceInput(0));
  tensors.erase(tensors.begin() + positionIn(node, 1, std::ssize(tensors) - 1));
  return give(node, tensors, node.anyInput(0).element);
}

Value concatenateSequence(Node &node) {
  Tensors tensors(node.sequenceInput(0));
  if (tensors.empty())
    throw Error("the sequence is empty");
  int64_t axis = node.integer("axis");
  if (node.integer("new_axis", 0) != 0)
    for (Value &tensor : tensors)
      tensor = node.call("Unsqueeze", {tensor, node.b.integers(axis)});
  node.outputs[0].element = node.anyInput(0).element;
  return node.call("Concat", tensors, {{"axis", axis}});
}

} // namespace

void addSequenceHandlers(HandlerTable &table) {
  table.add("Identity", 7, [](Node &n) {
    n.outputs[0] = n.anyInput(0);
    return Value();
  });
  table.add("SequenceEmpty", 11, [](Node &n) { return give(n, {}, std::nullopt); });
  table.add("SequenceConstruct", 11,
            [](Node &n) { return give(n, n.allInputs(), n.declaredType(0)); });
  table.add("SequenceInsert", 11, insert, "The position must be known at compile time");
  table.add("SequenceErase", 11, erase, "The position must be known at compile time");
  table.add("SequenceLength", 11,
            [](Node &n) { return n.b.reshape(n.b.integers(std::ssize(n.sequenceInput(0))), {}); });
  table.add("ConcatFromSequence", 11, concatenateSequence);
}

} // namespace gpipe
