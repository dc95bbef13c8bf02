#include "Batching/BatchTracking.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

bool isSum(Operation *op) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce && reduce.getKind() == Reduction::Sum;
}

class BatchTracker {
public:
  BatchTracker(ModelOp model, TrackedBatch &tracked, KnownValues &known, bool allowsTotals)
      : batch(static_cast<int64_t>(model.getMicroBatchSize())), allowsTotals(allowsTotals),
        tracked(tracked), strides(tracked.strides), offsets(strides, batch, known) {
    for (auto custom : model.getOps<CustomGradientOp>())
      formulas.insert_range(custom.getFormulas());
  }

  /// Returns false if `op` mixes samples.
  bool visit(Operation *op) {
    if (auto input = dyn_cast<InputOp>(op))
      if (std::optional<uint64_t> axis = input.getBatchAxis())
        strides[input] = innerSize(input, static_cast<int64_t>(*axis));
    if (auto output = dyn_cast<OutputOp>(op))
      return visitOutput(output);
    if (auto custom = dyn_cast<CustomGradientOp>(op))
      return visitCustomGradient(custom);

    bool readsSamples =
        llvm::any_of(op->getOperands(), [&](Value x) { return strides.contains(x); });
    if (llvm::any_of(op->getOperands(), [&](Value x) { return weightGradients.contains(x); })) {
      weightGradients.insert_range(op->getResults());
      return !readsSamples;
    }
    if (!readsSamples || (op->getNumResults() > 0 && follow(op)))
      return true;
    if (formulas.contains(op) && (isSum(op) || isContraction(op) || isa<ScatterAddOp>(op)))
      weightGradients.insert(op->getResult(0));
    else if (allowsTotals && isSum(op))
      tracked.totals.push_back(cast<ReduceOp>(op));
    else
      return false;
    return true;
  }

private:
  /// Gives the result a stride, if one suits all the operands that have samples.
  bool follow(Operation *op) {
    auto suits = [&](int64_t stride) {
      return llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
        return !strides.contains(operand.get()) ||
               offsets.strideIn(operand, stride) == strides.at(operand.get());
      });
    };
    SmallVector<int64_t> candidates = candidateStrides(op);
    const int64_t *stride = llvm::find_if(candidates, suits);
    if (stride == candidates.end())
      return false;
    for (Value result : op->getResults().take_front(isa<DropoutOp>(op) ? 2 : 1))
      strides[result] = *stride;
    if (!offsets.of(op->getResult(0), *stride))
      notePositional(op);
    if (auto lookup = offsets.asBlockLookup(op, *stride); lookup && !lookup->offset.isOwnBlock)
      tracked.uncheckedLookups.emplace_back(op, *lookup);
    return true;
  }

  SmallVector<int64_t> candidateStrides(Operation *op) {
    SmallVector<int64_t> candidates;
    for (OpOperand &operand : op->getOpOperands())
      if (strides.contains(operand.get()))
        if (auto stride = strideInResult(operand, strides.at(operand.get()), batch))
          candidates.push_back(*stride);
    if (!isa<GatherOp, ScatterAddOp>(op))
      return candidates;
    bool gathers = isa<GatherOp>(op);
    Value indices = op->getOperand(1), table = gathers ? op->getOperand(0) : op->getResult(0);
    int64_t width = innerSize(table, op->getAttrOfType<IntegerAttr>("axis").getInt());
    for (int64_t stride : offsets.possibleStrides(indices))
      if (auto offset = offsets.of(indices, stride); offset && offset->step > 0)
        candidates.push_back((gathers ? stride : offset->step) * width);
    return candidates;
  }

  /// The runtime joins micro-batches along the batch axis, so each sample must be one piece of it.
  bool visitOutput(OutputOp output) {
    Value value = output.getValue();
    std::optional<uint64_t> axis = output.getBatchAxis();
    if (!axis || sizeOf(value) == 0)
      return !strides.contains(value);
    int64_t stride = product(shapeOf(value).drop_front(*axis)) / batch;
    if (strides.contains(value) && strides.at(value) != stride)
      return false;
    if (auto offset = offsets.of(value, stride); !offset || offset->step != 0)
      notePositional(output);
    return true;
  }

  /// A gradient that was summed over the batch may go only to what has no samples.
  bool visitCustomGradient(CustomGradientOp op) {
    for (auto [value, result] : llvm::zip_equal(op.getValues(), op.getResults()))
      if (strides.contains(value)) {
        int64_t stride = strides.at(value);
        strides[result] = stride;
      }
    return llvm::all_of(llvm::zip_equal(op.getInputs(), op.getGradients()), [&](auto pair) {
      auto [input, gradient] = pair;
      if (!strides.contains(gradient))
        return !strides.contains(input) || !weightGradients.contains(gradient);
      return !strides.contains(input) || strides.at(input) == strides.at(gradient);
    });
  }

  void notePositional(Operation *op) {
    if (!tracked.positional)
      tracked.positional = op;
  }

  int64_t batch;
  bool allowsTotals;
  TrackedBatch &tracked;
  BatchStrides &strides;
  SampleOffsets offsets;
  DenseSet<Operation *> formulas;
  /// What the formulas of custom gradients sum over the batch, which micro-batches can add up.
  DenseSet<Value> weightGradients;
};

} // namespace

TrackedBatch trackBatch(ModelOp model, KnownValues &known, bool allowsTotals) {
  TrackedBatch tracked;
  if (model.getMicroBatchSize() == 1)
    return tracked;
  BatchTracker tracker(model, tracked, known, allowsTotals);
  for (Operation &op : *model.getBody())
    if (!tracker.visit(&op)) {
      tracked.mixer = &op;
      break;
    }
  return tracked;
}

} // namespace gpipe
