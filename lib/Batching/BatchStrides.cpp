#include "Batching/BatchStrides.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;
using Axis = std::optional<int64_t>;

Axis axisByRule(const DimensionRule &rule, OpOperand &operand, int64_t axis) {
  // Its statistics do mix samples, but a user who splits such a batch has accepted that.
  if (isa<BatchNormOp>(operand.getOwner()))
    return operand.getOperandNumber() == 0 && axis != 1 ? Axis(axis) : std::nullopt;
  return rule.axisInResult(operand.getOperandNumber(), axis);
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
  return axisByRule(dimensionRuleOf(operand.getOwner()), operand, axis);
}

std::optional<int64_t> strideInResult(OpOperand &operand, int64_t stride, int64_t batch) {
  Operation *op = operand.getOwner();
  DimensionRule rule = dimensionRuleOf(op);
  if (rule.keepsPositions)
    return stride;
  Axis axis = axisOfBatch(operand.get(), stride, batch);
  Axis moved = axis ? axisByRule(rule, operand, *axis) : std::nullopt;
  if (!axis || !moved)
    return std::nullopt;
  return stride / innerSize(operand.get(), *axis) * innerSize(op->getResult(0), *moved);
}

std::optional<int64_t> strideInOperand(OpOperand &operand, int64_t stride, int64_t batch) {
  Value result = operand.getOwner()->getResult(0);
  DimensionRule rule = dimensionRuleOf(operand.getOwner());
  if (rule.keepsPositions)
    return stride;
  if (Axis axis = axisOfBatch(result, stride, batch))
    for (int64_t own = 0; own < rankOf(operand.get()); ++own)
      if (axisByRule(rule, operand, own) == axis)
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
