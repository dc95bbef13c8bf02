#include "Transforms/BufferUpdates.h"

#include "nn/Builder.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

static void lowerUpdate(AssignOp assign, int64_t microBatches) {
  auto buffer = assign.getWeights().front().getDefiningOp<WeightOp>();
  Value value = assign.getValues().front();
  nn::Builder b(assign);
  // Only floats are summed. A counter's change fits one, where the counter itself may not.
  bool addsChange = !isFloat(value) && !elementOf(value).isInteger(1);
  Value sum = b.make<AccumulateOp>(
      b.cast(addsChange ? b.sub(value, buffer) : value, b.builder.getF32Type()));

  b.builder.setInsertionPointToEnd(assign->getBlock());
  b.phase = Phase::Update;
  Value mean =
      b.cast(b.div(sum, b.fullLike(sum, static_cast<double>(microBatches))), elementOf(value));
  auto update = b.create<AssignOp>(buffer.getResult(), addsChange ? b.add(buffer, mean) : mean);

  // It has the role of a trained weight, since it changes, but gets no gradient.
  if (!isFloat(buffer))
    return;
  nn::Builder after(buffer);
  after.builder.setInsertionPointAfter(buffer);
  auto detached = after.create<DetachOp>(buffer.getResult(), Value());
  buffer.getResult().replaceUsesWithIf(detached, [&](OpOperand &use) {
    return use.getOwner() != detached && use.getOwner() != update;
  });
}

SmallVector<StringRef> lowerBufferUpdates(ModelOp model, int64_t microBatches) {
  SmallVector<StringRef> names;
  for (AssignOp assign : llvm::to_vector(model.getOps<AssignOp>())) {
    if (phaseOf(assign) == Phase::Update)
      continue;
    auto source = cast<OpResult>(assign.getValues().front());
    if (!isa<BatchNormOp>(source.getOwner()) || source.getResultNumber() == 0) {
      names.push_back(assign.getWeights().front().getDefiningOp<WeightOp>().getName());
      lowerUpdate(assign, microBatches);
    }
    assign.erase();
  }
  return names;
}

} // namespace gpipe
