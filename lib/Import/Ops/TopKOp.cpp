// ONNX's TopK, as a sort.

#include "Import/Node.h"
#include "Import/Ops/Choices.h"

using namespace mlir;

namespace gpipe {
namespace {

Value topK(Node &node, int64_t count) {
  nn::Builder &b = node.b;
  Value x = node.input(0);
  int64_t last = nn::rankOf(x) - 1, axis = resolveAxis(node.integer("axis", -1), last + 1);
  if (count < 0 || count > nn::shapeOf(x)[axis])
    throw Error("it cannot take ", count, " of ", nn::shapeOf(x)[axis], " elements");
  Value keys = nn::elementOf(x).isInteger(1) ? b.cast(x, b.builder.getI32Type()) : x;
  Value indices = b.moveAxis(
      b.sort(b.moveAxis(keys, axis, last), count, node.integer("largest", 1) != 0), last, axis);
  if (node.outputs.size() > 1)
    node.outputs[1].tensor = indices;
  return takeAlong(b, x, indices, axis);
}

} // namespace

void addTopKHandlers(HandlerTable &table) {
  table.add("TopK", 7, [](Node &n) { return topK(n, n.integer("k")); });
  table.add(
      "TopK", 10, [](Node &n) { return topK(n, n.knownInteger(1)); }, "k is known at compile time");
}

} // namespace gpipe
