// The forward recursion of connectionist temporal classification, after Graves et al. (2006).
// Autodiff of the loop is the backward recursion.

#include "Import/Ops/Compositions.h"
#include "Import/RolledLoop.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// Stands for the logarithm of 0, whose gradient would be NaN.
constexpr double kImpossible = -1e30;

Value advanceAlignments(nn::Builder &b, Value sums, Value scores, Value maySkip) {
  Value impossible = b.full({}, elementOf(sums), kImpossible);
  auto shifted = [&](int64_t states) {
    return b.slice(padWith(b, sums, 1, states, 0, impossible), 1, 0, shapeOf(sums)[1]);
  };
  std::array ways{sums, shifted(1), b.select(maySkip, shifted(2), impossible)};
  // A rounded shift has no gradient to compute.
  Value shift = b.unary(UnaryKind::Ceil, b.binary(BinaryKind::Max, ways[0],
                                                  b.binary(BinaryKind::Max, ways[1], ways[2])));
  for (Value &way : ways)
    way = b.unary(UnaryKind::Exp, b.sub(way, shift));
  Value all = b.add(b.unary(UnaryKind::Log, b.add(ways[0], b.add(ways[1], ways[2]))), shift);
  return b.binary(BinaryKind::Max, b.add(all, scores), impossible);
}

/// From the states' log-probabilities [samples, frames, states], whether each state may follow the
/// one two before it, and the real frames, to the log-probability of ending in each state.
Value sumAlignments(Node &node) {
  nn::Builder &b = node.b;
  Value scores = node.floatInput(0), maySkip = node.input(1);
  if (rankOf(scores) != 3 || sizeOf(scores) == 0 || rankOf(maySkip) != 2)
    throw Error("it needs scores for each frame and state, and a boolean for each state");
  int64_t samples = shapeOf(scores)[0], frames = shapeOf(scores)[1];
  Type index = b.builder.getI64Type();
  Value isReal = b.compare(Predicate::Lt, b.positions({frames, 1, 1}, 0, index),
                           b.reshape(asIndices(b, node.input(2)), {1, samples, 1}));
  scores = b.moveAxis(b.binary(BinaryKind::Max, scores, b.fullLike(scores, kImpossible)), 1, 0);
  Value states = b.positions({1, shapeOf(scores)[2]}, 1, index);
  Value sums = b.broadcast(
      b.mul(b.cast(b.compare(Predicate::Gt, states, 0), elementOf(scores)), kImpossible),
      shapeOf(scores).drop_front());
  auto step = [&](ArrayRef<GraphValue> carried, ArrayRef<GraphValue> frame) {
    Value before = carried[0].tensor;
    return std::vector<GraphValue>{{b.select(
        frame[1].tensor, advanceAlignments(b, before, frame[0].tensor, maySkip), before)}};
  };
  if (auto results =
          rollLoop(b, frames, GraphValue{sums}, {GraphValue{scores}, GraphValue{isReal}}, step))
    return results->front().tensor;
  for (int64_t frame = 0; frame < frames; ++frame) {
    auto at = [&](Value all) { return GraphValue{dropAxis(b, b.slice(all, 0, frame, 1), 0)}; };
    sums = step({GraphValue{sums}}, {at(scores), at(isReal)}).front().tensor;
  }
  return sums;
}

} // namespace

void addCtcHandlers(HandlerTable &table) { table.add("gpipe.SumAlignments", 1, sumAlignments); }

} // namespace gpipe
