// The norms, activations and GEMMs that ONNX Runtime's optimiser fuses, spelt out again.

#include "Import/Node.h"

using namespace mlir;

namespace gpipe {
namespace {

constexpr float kMicrosoftEpsilon = 1e-12F;

Value plusOptional(Node &node, Value x, size_t index) {
  return node.hasInput(index) ? node.b.add(x, node.input(index)) : x;
}

Value optionalInput(Node &node, size_t index) {
  return node.hasInput(index) ? node.input(index) : Value();
}

/// The fourth output is the sum, which is the next block's skip.
Value skipNorm(Node &node, bool simplified) {
  Value sum = plusOptional(node, node.b.add(node.floatInput(0), node.input(1)), simplified ? 3 : 4);
  if (node.outputs.size() > 3)
    node.outputs[3].tensor = sum;
  Node::Attribute epsilon{"epsilon", node.real("epsilon", kMicrosoftEpsilon)};
  if (simplified)
    return node.call("RMSNormalization", {sum, node.input(2)}, epsilon);
  return node.call("LayerNormalization", {sum, node.input(2), optionalInput(node, 3)}, epsilon);
}

Value simplifiedNorm(Node &node) {
  return node.call("RMSNormalization", {node.input(0), node.input(1)},
                   {{"epsilon", node.real("epsilon", 1e-5F)}, {"axis", node.integer("axis", -1)}});
}

Value embedAndNormalize(Node &node) {
  nn::Builder &b = node.b;
  Value tokens = node.inputOfRank(0, 2);
  Value positions = node.hasInput(8)
                        ? node.input(8)
                        : b.positions(nn::shapeOf(tokens).back(), 0, b.builder.getI64Type());
  Value sum = b.add(node.call("Gather", {node.input(2), tokens}),
                    node.call("Gather", {node.input(3), positions}));
  if (node.hasInput(1))
    sum = b.add(sum, node.call("Gather", {node.input(4), node.input(1)}));
  if (node.outputs.size() > 1) {
    // The number of tokens that are not masked.
    Value counted =
        node.hasInput(7) ? b.compare(nn::Predicate::Eq, node.input(7), 1) : b.fullLike(tokens, 0);
    Value count = b.reduceRows(nn::Reduction::Sum, b.cast(counted, b.builder.getI32Type()));
    node.outputs[1].tensor = b.reshape(count, nn::shapeOf(tokens).front());
  }
  if (node.outputs.size() > 2)
    node.outputs[2].tensor = sum;
  return node.call("LayerNormalization", {sum, node.input(5), node.input(6)},
                   {{"epsilon", node.real("epsilon", kMicrosoftEpsilon)}});
}

Value gelu(Node &node, const char *approximation) {
  return node.call("Gelu", plusOptional(node, node.floatInput(0), 1),
                   {{"approximate", approximation}});
}

Value fusedMatmul(Node &node) {
  if (node.integer("transBatchA", 0) != 0 || node.integer("transBatchB", 0) != 0)
    throw Error("transposed batches are not supported");
  auto operand = [&](size_t index, const char *transposed) {
    Value x = node.input(index);
    return node.integer(transposed, 0) != 0 && nn::rankOf(x) > 1 ? node.b.swapLastAxes(x) : x;
  };
  return node.b.mul(node.call("MatMul", {operand(0, "transA"), operand(1, "transB")}),
                    node.real("alpha", 1));
}

} // namespace

void addFusedLayerHandlers(HandlerTable &table) {
  // ONNX Runtime puts these two in the default domain, at any opset.
  table.add("SimplifiedLayerNormalization", 7, simplifiedNorm, "First output only");
  table.add("LayerNormalization", 7, [](Node &n) {
    return n.call("LayerNormalization", {n.input(0), n.input(1), optionalInput(n, 2)},
                  {{"epsilon", n.real("epsilon", 1e-5F)}, {"axis", n.integer("axis", -1)}});
  });

  table.add(
      "com.microsoft.SkipLayerNormalization", 1, [](Node &n) { return skipNorm(n, false); },
      "No statistics");
  table.add(
      "com.microsoft.SkipSimplifiedLayerNormalization", 1,
      [](Node &n) { return skipNorm(n, true); }, "No statistics");
  table.add("com.microsoft.EmbedLayerNormalization", 1, embedAndNormalize);
  table.add("com.microsoft.Gelu", 1, [](Node &n) { return gelu(n, "none"); });
  table.add("com.microsoft.BiasGelu", 1, [](Node &n) { return gelu(n, "none"); });
  table.add("com.microsoft.FastGelu", 1, [](Node &n) { return gelu(n, "tanh"); });
  table.add("com.microsoft.QuickGelu", 1, [](Node &n) {
    Value x = n.floatInput(0);
    return n.b.mul(x, n.b.unary(nn::UnaryKind::Sigmoid, n.b.mul(x, n.real("alpha", 1.702F))));
  });
  table.add("com.microsoft.FusedMatMul", 1, fusedMatmul, "No transposed batches");
}

} // namespace gpipe
