#include "BatchTracking.h"

#include "nn/Builder.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// The element at row-major index `i` of a tensor belongs to sample `i / stride % batch`. Unlike
/// an axis number, that stride survives any reshape.
class BatchTracker {
public:
  explicit BatchTracker(int64_t batch) : batch(batch) {}

  /// Returns false if `op` mixes samples.
  bool visit(Operation *op) {
    if (auto input = dyn_cast<InputOp>(op))
      if (std::optional<uint64_t> axis = input.getBatchAxis())
        strides[input] = innerSize(input, static_cast<int64_t>(*axis));
    if (auto output = dyn_cast<OutputOp>(op))
      return !strides.contains(output.getValue()) || holdsSamplesInTurn(output);
    for (OpOperand &operand : op->getOpOperands()) {
      if (!strides.contains(operand.get()) || isLookupAlongBatch(operand))
        continue;
      std::optional<int64_t> stride = strideInResult(operand);
      if (!stride || strides.try_emplace(op->getResult(0), *stride).first->second != *stride)
        return false;
    }
    return true;
  }

private:
  static int64_t innerSize(Value tensor, int64_t axis) {
    return product(shapeOf(tensor).drop_front(axis + 1));
  }

  /// The runtime joins micro-batches along the batch axis, so each sample must be one piece of it.
  bool holdsSamplesInTurn(OutputOp output) const {
    std::optional<uint64_t> axis = output.getBatchAxis();
    return axis && strides.at(output.getValue()) * batch ==
                       product(shapeOf(output.getValue()).drop_front(*axis));
  }

  /// The one axis that holds the whole batch.
  std::optional<int64_t> batchAxis(Value tensor) const {
    int64_t stride = strides.at(tensor);
    for (int64_t axis = 0; axis < rankOf(tensor); ++axis) {
      int64_t inner = innerSize(tensor, axis);
      if (stride % inner == 0 && inner * shapeOf(tensor)[axis] % (stride * batch) == 0)
        return axis;
    }
    return std::nullopt;
  }

  bool isLookupAlongBatch(OpOperand &operand) const {
    auto gather = dyn_cast<GatherOp>(operand.getOwner());
    // A lookup of fewer entries than there are samples cannot give each sample its own.
    return gather && operand.getOperandNumber() == 0 && sizeOf(gather.getIndices()) % batch == 0 &&
           batchAxis(operand.get()) == static_cast<int64_t>(gather.getAxis());
  }

  std::optional<int64_t> strideInResult(OpOperand &operand) const {
    Operation *op = operand.getOwner();
    Value from = operand.get(), to = op->getResult(0);
    if (isElementwise(op) || isa<ReshapeOp>(op))
      return strides.at(from);
    std::optional<int64_t> axis = batchAxis(from);
    std::optional<int64_t> moved = axis ? axisInResult(operand, *axis) : std::nullopt;
    if (!axis || !moved || shapeOf(to)[*moved] != shapeOf(from)[*axis])
      return std::nullopt;
    return strides.at(from) / innerSize(from, *axis) * innerSize(to, *moved);
  }

  /// Where an axis of an operand ends up, if the op treats its positions independently.
  static std::optional<int64_t> axisInResult(OpOperand &operand, int64_t axis) {
    using Axis = std::optional<int64_t>;
    bool isFirst = operand.getOperandNumber() == 0;
    int64_t last = rankOf(operand.get()) - 1;
    auto keptIf = [&](bool independent) { return independent ? Axis(axis) : std::nullopt; };
    return TypeSwitch<Operation *, Axis>(operand.getOwner())
        .Case([&](TransposeOp op) { return invertPermutation(op.getPermutation())[axis]; })
        .Case([&](SliceOp op) { return keptIf(op.getSteps()[axis] == 1); })
        .Case([&](MatmulOp) { return keptIf(axis != (isFirst ? last : last - 1)); })
        .Case<SoftmaxOp, NormalizeOp>([&](auto) { return keptIf(axis != last); })
        .Case<ConvOp, ConvInputGradOp, PoolOp>([&](auto) { return keptIf(isFirst && axis == 0); })
        .Case([&](GatherOp op) -> Axis {
          auto lookedUp = static_cast<int64_t>(op.getAxis());
          if (!isFirst)
            return lookedUp + axis;
          return axis > lookedUp ? axis + rankOf(op.getIndices()) - 1 : keptIf(axis < lookedUp);
        })
        .Default(Axis(axis));
  }

  int64_t batch;
  DenseMap<Value, int64_t> strides;
};

} // namespace

Operation *findSampleMixer(ModelOp model) {
  if (model.getMicroBatchSize() == 1)
    return nullptr;
  BatchTracker tracker(static_cast<int64_t>(model.getMicroBatchSize()));
  for (Operation &op : *model.getBody())
    if (!tracker.visit(&op))
      return &op;
  return nullptr;
}

} // namespace gpipe
