#include "Autodiff/LoopGradients.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

LoopGradients::LoopGradients(Block &block)
    : forward(block), block(block), firstUnused(unusedLoopNumber(block)) {}

LoopAttr LoopGradients::reverseOf(LoopAttr loop) const {
  return LoopAttr::get(loop.getContext(), firstUnused + loop.getNumber(), loop.getLength(),
                       loop.getChunk(), !loop.getReverse(), loop.getExtent(), 0);
}

/// For a value of a forward loop.
Value LoopGradients::stackOf(Value value) {
  if (auto step = value.getDefiningOp<StepOp>()) {
    Shape shape{step.getLoop().getLength()};
    llvm::append_range(shape, shapeOf(value));
    nn::Builder b(step);
    return b.reshape(step.getInput(), shape);
  }
  Value &stack = stacks[value];
  if (!stack) {
    nn::Builder b(value.getDefiningOp());
    b.builder.setInsertionPointAfterValue(value);
    stack = stackEntries(b, value, forward.of(value));
  }
  return stack;
}

Value LoopGradients::sumOverSteps(nn::Builder &b, Value gradient, LoopAttr loop) {
  auto gemm = gradient.getDefiningOp<MatmulOp>();
  if (!gemm || rankOf(gemm) != 2)
    return b.make<TotalOp>(gradient.getType(), gradient, reverseOf(loop));
  // One tall GEMM after the loop is much faster than a flat one in each step.
  Phase phase = std::exchange(b.phase, Phase::InputGradient);
  auto allSteps = [&](Value rows) {
    Value stack = forward.of(rows) && !isView(rows.getDefiningOp())
                      ? stackOf(rows)
                      : stackEntries(b, rows, reverseOf(loop));
    return b.reshape(stack, {loop.getLength() * shapeOf(rows)[0], shapeOf(rows)[1]});
  };
  Value lhs = allSteps(b.swapLastAxes(gemm.getLhs())), rhs = allSteps(gemm.getRhs());
  b.phase = phase;
  return b.matmul(b.swapLastAxes(lhs), rhs);
}

Value LoopGradients::restore(nn::Builder &b, Value value) {
  if (Value known = restored.lookup(value))
    return known;
  Operation *op = value.getDefiningOp();
  // The backward pass has made views of its own.
  LoopAttr loop = forward.of(viewedTensor(value));
  if (!loop)
    return value;
  if (entersLoop(op) || isLibraryCall(op))
    return restored[value] = entryOf(b, stackOf(value), reverseOf(loop));
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value x) { return restore(b, x); });
  Operation *copy = b.builder.clone(*op);
  copy->setOperands(operands);
  b.tag(copy);
  for (auto [original, again] : llvm::zip_equal(op->getResults(), copy->getResults()))
    restored[original] = again;
  return restored[value];
}

void LoopGradients::restoreForwardValues() {
  if (forward.bodies.empty())
    return;
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block))) {
    if (phaseOf(op) == Phase::Forward)
      continue;
    nn::Builder b(op);
    for (OpOperand &operand : op->getOpOperands())
      operand.set(restore(b, operand.get()));
  }
  eraseDeadOps(block);
  // A loop is one launch, and so has one phase.
  for (const auto &[loop, body] : Loops(block).bodies)
    if (loop.getNumber() >= firstUnused)
      for (Operation *op : llvm::make_filter_range(body, std::not_fn(isView)))
        setPhase(op, Phase::InputGradient);
}

} // namespace gpipe
