#include "Batching/BatchStrides.h"

#include "Import/TrainingMode.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;
using Axis = std::optional<int64_t>;

bool keepsPositions(Operation *op) {
  return isElementwise(op) || isDropout(op) ||
         isa<ReshapeOp, DetachOp, IncomingGradientOp, FlatIndexOp>(op);
}

Axis independentAxis(OpOperand &operand, int64_t axis) {
  bool isFirst = operand.getOperandNumber() == 0;
  int64_t last = rankOf(operand.get()) - 1;
  auto keptIf = [&](bool independent) { return independent ? Axis(axis) : std::nullopt; };
  if (isBatchNorm(operand.getOwner()))
    return keptIf(isFirst && axis != 1);
  return TypeSwitch<Operation *, Axis>(operand.getOwner())
      .Case([&](TransposeOp op) { return invertPermutation(op.getPermutation())[axis]; })
      .Case([&](SliceOp op) { return keptIf(op.getSteps()[axis] == 1); })
      .Case([&](MatmulOp) { return keptIf(axis != (isFirst ? last : last - 1)); })
      .Case<SoftmaxOp, NormalizeOp, CrossEntropyOp>([&](auto) { return keptIf(axis != last); })
      .Case<ConvOp, ConvInputGradOp, PoolOp>([&](auto) { return keptIf(isFirst && axis == 0); })
      .Case([&](PoolGradOp) { return keptIf(axis == 0); })
      .Case<ReshapeOp, ConvFilterGradOp, CustomGradientOp>([](auto) { return std::nullopt; })
      .Case([&](GatherOp op) -> Axis {
        auto lookedUp = static_cast<int64_t>(op.getAxis());
        if (!isFirst)
          return lookedUp + axis;
        return axis > lookedUp ? axis + rankOf(op.getIndices()) - 1 : keptIf(axis < lookedUp);
      })
      .Case([&](ScatterAddOp op) -> Axis {
        auto first = static_cast<int64_t>(op.getAxis());
        int64_t indexed = rankOf(op.getIndices());
        return isFirst && axis >= first + indexed ? axis - indexed + 1
                                                  : keptIf(isFirst && axis < first);
      })
      .Default(Axis(axis));
}

} // namespace

Axis axisOfBatch(Value tensor, int64_t stride, int64_t batch) {
  if (sizeOf(tensor) == 0 || stride == 0)
    return std::nullopt;
  for (int64_t axis = 0; axis < rankOf(tensor); ++axis) {
    int64_t inner = innerSize(tensor, axis);
    if (stride % inner == 0 && inner * shapeOf(tensor)[axis] % (stride * batch) == 0)
      return axis;
  }
  return std::nullopt;
}

Axis axisInResult(OpOperand &operand, int64_t axis) {
  Axis moved = independentAxis(operand, axis);
  Value result = operand.getOwner()->getResult(0);
  return moved && shapeOf(result)[*moved] == shapeOf(operand.get())[axis] ? moved : std::nullopt;
}

std::optional<int64_t> strideInResult(OpOperand &operand, int64_t stride, int64_t batch) {
  Operation *op = operand.getOwner();
  if (keepsPositions(op))
    return stride;
  Axis axis = axisOfBatch(operand.get(), stride, batch);
  Axis moved = axis ? axisInResult(operand, *axis) : std::nullopt;
  if (!axis || !moved)
    return std::nullopt;
  return stride / innerSize(operand.get(), *axis) * innerSize(op->getResult(0), *moved);
}

std::optional<int64_t> strideInOperand(OpOperand &operand, int64_t stride, int64_t batch) {
  Value result = operand.getOwner()->getResult(0);
  if (keepsPositions(operand.getOwner()))
    return stride;
  if (Axis axis = axisOfBatch(result, stride, batch))
    for (int64_t own = 0; own < rankOf(operand.get()); ++own)
      if (axisInResult(operand, own) == axis)
        return stride / innerSize(result, *axis) * innerSize(operand.get(), own);
  return std::nullopt;
}

Value spreadOverSamples(nn::Builder &b, Value values, Value like, int64_t stride) {
  int64_t samples = sizeOf(values);
  Value column = b.reshape(values, {1, samples, 1});
  return b.reshape(b.broadcast(column, {sizeOf(like) / samples / stride, samples, stride}),
                   shapeOf(like));
}

} // namespace gpipe
