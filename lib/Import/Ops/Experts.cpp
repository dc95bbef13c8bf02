#include "Import/Ops/Experts.h"

#include "Import/Node.h"
#include "Import/Ops/Choices.h"
#include "Import/Ops/Compositions.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

bool followsFromWeights(Value tensor, int depth = 0) {
  constexpr int kDeepest = 16;
  Operation *op = tensor.getDefiningOp();
  if (isSource(op))
    return isa<WeightOp, ConstantOp>(op);
  return depth < kDeepest &&
         llvm::all_of(op->getOperands(), [&](Value x) { return followsFromWeights(x, depth + 1); });
}

/// Null unless `matrices` are looked up along the first axis of a stack.
std::pair<Value, Value> stackAndExpertsOf(nn::Builder &b, Value matrices) {
  auto transpose = matrices.getDefiningOp<TransposeOp>();
  int64_t rank = rankOf(matrices);
  if (transpose && (transpose.getPermutation().back() != rank - 2 ||
                    !llvm::is_sorted(transpose.getPermutation().drop_back())))
    return {};
  Value looked = transpose ? transpose.getInput() : matrices, source = looked;
  while (auto reshape = source.getDefiningOp<ReshapeOp>())
    source = reshape.getInput();
  auto gather = source.getDefiningOp<GatherOp>();
  if (!gather || gather.getAxis() != 0 || rankOf(gather.getTable()) != 3 ||
      shapeOf(gather.getTable()).drop_front() != shapeOf(looked).take_back(2) ||
      !followsFromWeights(gather.getTable()) || followsFromWeights(gather.getIndices()))
    return {};
  Value stack = gather.getTable(), experts = gather.getIndices();
  int64_t count = shapeOf(stack).front();
  // A lookup reports an index that is out of range, and a routed GEMM would not.
  if (!isKnownBelow(experts, count))
    experts = b.gather(b.integers(axisRange(0, count)), experts, 0);
  return {transpose ? b.swapLastAxes(stack) : stack, b.reshape(experts, sizeOf(experts))};
}

/// Microsoft's MoE, whose matrices have a row for each of their outputs.
class Mixture {
public:
  explicit Mixture(Node &node) : node(node), b(node.b) {}

  Value run() {
    if (node.integer("use_sparse_mixer", 0) != 0)
      throw Error("use_sparse_mixer is not supported");
    Value x = node.inputOfRank(0, 2), logits = node.inputOfRank(1, 2);
    int64_t width = shapeOf(x).back(), tokens = product(shapeOf(x).drop_back());
    int64_t count = shapeOf(logits).back(), k = node.integer("k", 1);
    if (k < 1 || k > count || sizeOf(logits) != tokens * count)
      throw Error("it cannot choose ", k, " experts for each of ", tokens, " tokens by scores of ",
                  formatShape(shapeOf(logits)));
    logits = b.reshape(logits, {tokens, count});
    Value chosen = b.sort(logits, k, /*descending=*/true);
    Value weights = node.integer("normalize_routing_weights", 0) != 0
                        ? b.make<SoftmaxOp>(takeAlong(b, logits, chosen, 1))
                        : takeAlong(b, b.make<SoftmaxOp>(logits), chosen, 1);
    experts = b.reshape(chosen, tokens * k);
    Value rows = b.reshape(b.broadcast(b.reshape(x, {tokens, 1, width}), {tokens, k, width}),
                           {tokens * k, width});
    Value results = b.reshape(layer(activate(rows), 4), {tokens, k, width});
    return b.reshape(b.reduce(Reduction::Sum, b.mul(results, insertAxis(b, weights, 2)), 1),
                     shapeOf(x));
  }

private:
  Value layer(Value rows, size_t input) {
    Value stack = node.floatInput(input);
    if (rankOf(stack) != 3 || shapeOf(stack).front() != shapeOf(node.input(1)).back())
      throw Error("input ", input, " needs a matrix for each expert");
    Value result = b.routedMatmul(rows, b.swapLastAxes(stack), experts);
    return node.hasInput(input + 1)
               ? b.add(result, b.gather(node.floatInput(input + 1), experts, 0))
               : result;
  }

  Value activate(Value rows) {
    std::string kind = node.text("activation_type", "relu");
    Value x = layer(rows, 2), other = node.hasInput(6) ? layer(rows, 6) : Value();
    if (kind == "swiglu")
      return swiglu(x, other);
    if (kind == "relu")
      x = node.call("Relu", x);
    else if (kind == "gelu")
      x = node.call("Gelu", x, {{"approximate", "tanh"}});
    else if (kind == "silu")
      x = b.mul(x, node.call("Sigmoid", x));
    else if (kind != "identity")
      throw Error("activation_type ", quote(kind), " is unknown");
    return other ? b.mul(x, other) : x;
  }

  Value swiglu(Value gate, Value linear) {
    if (!linear) {
      int64_t half = shapeOf(gate).back() / 2;
      bool interleaves = node.integer("swiglu_fusion", 0) != 2;
      linear = b.slice(gate, 1, interleaves ? 1 : half, half, interleaves ? 2 : 1);
      gate = b.slice(gate, 1, 0, half, interleaves ? 2 : 1);
    }
    if (float limit = node.real("swiglu_limit", INFINITY); std::isfinite(limit)) {
      gate = b.binary(BinaryKind::Min, gate, b.fullLike(gate, limit));
      linear = b.binary(BinaryKind::Min, linear, b.fullLike(linear, limit));
      linear = b.binary(BinaryKind::Max, linear, b.fullLike(linear, -limit));
    }
    Value opening = node.call("Sigmoid", b.mul(gate, node.real("activation_alpha", 1)));
    return b.mul(b.mul(gate, opening), b.add(linear, node.real("activation_beta", 0)));
  }

  Node &node;
  nn::Builder &b;
  Value experts;
};

/// A GEMM of which only the rows with a true flag are needed: a mixture with one expert.
Value multiplyFlaggedRows(Node &node) {
  nn::Builder &b = node.b;
  Value matrix = node.floatInput(1);
  if (rankOf(matrix) != 2)
    throw Error("input 1 is not a matrix");
  auto transpose = matrix.getDefiningOp<TransposeOp>();
  Value stack = insertAxis(b, transpose ? transpose.getInput() : matrix, 0);
  return b.routedMatmul(node.floatInput(0), transpose ? b.swapLastAxes(stack) : stack,
                        b.add(b.cast(node.input(2), b.builder.getI64Type()), -1));
}

} // namespace

Value multiplyByChosen(nn::Builder &b, Value lhs, Value rhs) {
  bool isLeft = shapeOf(lhs).drop_back().back() == 1;
  if (!isFloat(lhs) || sizeOf(lhs) == 0 || sizeOf(rhs) == 0 ||
      (!isLeft && shapeOf(rhs).back() != 1))
    return {};
  auto [stack, experts] = stackAndExpertsOf(b, isLeft ? rhs : lhs);
  if (!stack)
    return {};
  Value rows = isLeft ? lhs : rhs;
  rows = b.reshape(rows, {sizeOf(experts), sizeOf(rows) / sizeOf(experts)});
  return b.routedMatmul(rows, isLeft ? stack : b.swapLastAxes(stack), experts);
}

void addExpertHandlers(HandlerTable &table) {
  table.add("gpipe.MatMulWhere", 1, multiplyFlaggedRows);
  table.add("com.microsoft.MoE", 1, [](Node &n) { return Mixture(n).run(); }, "No sparse mixer");
  // `QuantizedWeights` has made a MoE of those that it can.
  table.add(
      "com.microsoft.QMoE", 1,
      [](Node &) -> Value { throw Error("it is not supported inside a function"); },
      "Stored matrices, and no sparse mixer");
}

} // namespace gpipe
