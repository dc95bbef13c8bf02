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

/// The tensor whose entries along its first axis these are, in order, if there is one.
Value stackOf(ArrayRef<Value> entries) {
  Value stack;
  for (auto [number, entry] : llvm::enumerate(entries)) {
    auto reshape = entry.getDefiningOp<nn::ReshapeOp>();
    auto slice = reshape ? reshape.getInput().getDefiningOp<nn::SliceOp>() : nullptr;
    if (!slice || (stack && stack != slice.getInput()) ||
        std::cmp_not_equal(slice.getStarts()[0], number) ||
        nn::shapeOf(entry) != nn::shapeOf(slice.getInput()).drop_front() ||
        llvm::any_of(slice.getSteps(), [](int64_t step) { return step != 1; }) ||
        nn::shapeOf(slice).drop_front() != nn::shapeOf(entry))
      return {};
    stack = slice.getInput();
  }
  return nn::shapeOf(stack).front() == std::ssize(entries) ? stack : Value();
}

Value concatenateSequence(Node &node) {
  Tensors tensors(node.sequenceInput(0));
  if (tensors.empty())
    throw Error("the sequence is empty");
  int64_t axis = node.integer("axis");
  node.outputs[0].element = node.anyInput(0).element;
  bool addsAxis = node.integer("new_axis", 0) != 0;
  // As a rolled loop gives them.
  if (Value stack = stackOf(tensors); stack && axis >= 0 && axis < nn::rankOf(stack) - !addsAxis) {
    nn::Shape joined(nn::shapeOf(tensors.front()));
    Value moved = node.b.moveAxis(stack, 0, axis);
    if (addsAxis)
      return moved;
    joined[axis] *= std::ssize(tensors);
    return node.b.reshape(moved, joined);
  }
  if (addsAxis)
    for (Value &tensor : tensors)
      tensor = node.call("Unsqueeze", {tensor, node.b.integers(axis)});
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
