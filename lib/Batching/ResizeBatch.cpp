// Gives a model of several samples another number of them. The batch is followed from the inputs by
// its stride, so no size is taken for the batch because it happens to equal it.

#include "Batching/BatchStrides.h"
#include "Batching/Rebatch.h"
#include "Import/KnownValues.h"

#include <bit>

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

constexpr int kDeepestTiling = 256;
constexpr const char *kMixes = "combines different samples";
constexpr const char *kDiffers = "reads a stored tensor with a part for each sample, and those "
                                 "differ, train, or cannot be read";

class BatchResizer {
public:
  BatchResizer(int64_t from, int64_t to, KnownValues &known) : from(from), to(to), known(known) {}

  /// Builds the new ops beside the old. Returns why that is impossible, or null.
  const char *visit(Operation *op) {
    if (auto output = dyn_cast<OutputOp>(op))
      return resizeOutput(output);
    if (isa<AssignOp>(op))
      return strides.contains(op->getOperand(1)) ? kMixes : nullptr;
    std::optional<int64_t> stride;
    if (auto input = dyn_cast<InputOp>(op))
      if (std::optional<uint64_t> axis = input.getBatchAxis())
        stride = innerSize(input, static_cast<int64_t>(*axis));
    for (OpOperand &operand : op->getOpOperands()) {
      if (!strides.contains(operand.get()))
        continue;
      std::optional<int64_t> own = strideInResult(operand, strides.at(operand.get()), from);
      if (!own && isa<GatherOp>(op))
        return resizeLookup(cast<GatherOp>(op));
      if (!own || stride.value_or(*own) != *own)
        return kMixes;
      stride = own;
    }
    if (!stride)
      return nullptr;
    if (!axisOfBatch(op->getResult(0), *stride, from))
      return "spreads the batch over several axes";
    if (!rebuild(op, *stride, 0))
      return kDiffers;
    for (OpResult result : op->getResults())
      if (resized.contains({result, *stride}))
        strides[result] = *stride;
    return nullptr;
  }

  void replaceOutputs() {
    for (auto [output, value, axis] : outputs) {
      output.getValueMutable().assign(value);
      output.setBatchAxis(axis);
    }
  }

private:
  Shape resizedShape(Value tensor, int64_t axis) const {
    Shape shape(shapeOf(tensor));
    shape[axis] = shape[axis] / from * to;
    return shape;
  }

  const char *resizeOutput(OutputOp output) {
    Value value = output.getValue();
    bool isConstant = !strides.contains(value);
    if (isConstant && (rankOf(value) == 0 || shapeOf(value).front() != from))
      return nullptr;
    int64_t stride = isConstant ? innerSize(value, 0) : strides.at(value);
    std::optional<int64_t> axis = axisOfBatch(value, stride, from);
    if (!axis || product(shapeOf(value).drop_front(*axis)) != stride * from)
      return "interleaves the samples";
    Value result = resize(value, stride, 0);
    if (!result)
      return kDiffers;
    outputs.emplace_back(output, result, *axis);
    return nullptr;
  }

  /// Repeats `op` at the new size, where the batch has `stride` in its result.
  bool rebuild(Operation *op, int64_t stride, int depth) {
    std::optional<int64_t> axis = axisOfBatch(op->getResult(0), stride, from);
    if (!axis)
      return false;
    auto input = dyn_cast<InputOp>(op);
    bool follows = isa<BroadcastOp>(op) || (input && input.getBatchAxis());
    SmallVector<Value> operands(op->getOperands());
    for (OpOperand &operand : op->getOpOperands())
      if (std::optional<int64_t> own = strideInOperand(operand, stride, from)) {
        Value &value = operands[operand.getOperandNumber()];
        value = resize(value, *own, depth + 1);
        if (!value)
          return false;
        follows = true;
      }
    if (!follows)
      return false;

    nn::Builder b = builderAfter(op);
    auto isBatched = [&](OpResult result) {
      return result.getResultNumber() == 0 || !isa<BatchNormOp>(op);
    };
    Operation *copy = repeatOp(b, op, operands, [&](OpResult result) {
      return isBatched(result) ? resizedShape(result, *axis) : Shape(shapeOf(result));
    });
    if (nn::dependsOnMode(op))
      setSampleStride(copy, stride);
    for (auto [original, result] : llvm::zip_equal(op->getResults(), copy->getResults()))
      if (isBatched(original))
        resized[{original, stride}] = result;
    return true;
  }

  /// A tensor that does not follow from the samples can be resized if it is the same for each: by
  /// the way that it is computed, or else by its values. Null if it is neither.
  Value resize(Value tensor, int64_t stride, int depth) {
    std::pair key(tensor, stride);
    if (!resized.contains(key) &&
        (depth > kDeepestTiling || !rebuild(tensor.getDefiningOp(), stride, depth))) {
      Value repeated = repeats(tensor, stride, 0) ? repeatFirstSample(tensor, stride, 0) : nullptr;
      resized[key] = repeated;
    }
    return resized.lookup(key);
  }

  /// Whether each sample's part of `tensor` is that of the one before, plus `step`.
  bool repeats(Value tensor, int64_t stride, int64_t step) {
    if (!axisOfBatch(tensor, stride, from))
      return false;
    if (step == 0 && uniformValue(tensor))
      return true;
    const KnownValues::Elements *elements = known.of(tensor);
    return elements && llvm::all_of(llvm::seq(stride, sizeOf(tensor)), [&](int64_t index) {
             const Number &own = (*elements)[index], &before = (*elements)[index - stride];
             return index / stride % from == 0 ||
                    (static_cast<uint64_t>(own.integer) - before.integer ==
                         static_cast<uint64_t>(step) &&
                     std::bit_cast<uint32_t>(own.real) == std::bit_cast<uint32_t>(before.real));
           });
  }

  Value repeatFirstSample(Value tensor, int64_t stride, int64_t step) const {
    nn::Builder b = builderAfter(tensor.getDefiningOp());
    Shape bySample{sizeOf(tensor) / stride / from, from, stride};
    Value first = b.slice(b.reshape(tensor, bySample), 1, 0, 1);
    bySample[1] = to;
    Value all = b.broadcast(first, bySample);
    if (step != 0)
      all = b.add(all, b.mul(b.positions(bySample, 1, elementOf(all)), static_cast<double>(step)));
    return b.reshape(all, resizedShape(tensor, axisOfBatch(tensor, stride, from).value_or(0)));
  }

  /// A lookup along the batch, as exporters spell masks. Its indices must be known, and must take
  /// the same entries from each sample in turn.
  const char *resizeLookup(GatherOp gather) {
    Value table = gather.getTable(), indices = gather.getIndices();
    auto axis = static_cast<int64_t>(gather.getAxis());
    const KnownValues::Elements *entries = known.of(indices);
    if (!entries || !strides.contains(table) ||
        strides.at(table) * from != product(shapeOf(table).drop_front(axis)))
      return "looks along the batch with indices that are not known to keep the samples apart";
    int64_t step = shapeOf(table)[axis] / from;
    auto isInFirstSample = [&](Number index) { return index.integer >= 0 && index.integer < step; };
    int64_t stride = llvm::find_if_not(*entries, isInFirstSample) - entries->begin();
    if (!repeats(indices, stride, step))
      return kMixes;
    for (auto [position, index] : llvm::enumerate(*entries))
      if (position / stride % from == 0 && !isInFirstSample(index))
        return kMixes;

    Value moved = repeatFirstSample(indices, stride, step);
    Value result = builderAfter(gather).gather(resize(table, strides.at(table), 0), moved, axis);
    stride *= innerSize(table, axis);
    strides[gather] = stride;
    resized[{gather, stride}] = result;
    return nullptr;
  }

  int64_t from, to;
  KnownValues &known;
  BatchStrides strides;
  /// By the original and the batch's stride in it.
  DenseMap<std::pair<Value, int64_t>, Value> resized;
  SmallVector<std::tuple<OutputOp, Value, int64_t>> outputs;
};

} // namespace

std::optional<ResizeObstacle> resizeBatch(ModelOp model, int64_t batch, KnownValues &known) {
  BatchResizer resizer(static_cast<int64_t>(model.getMicroBatchSize()), batch, known);
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(*model.getBody())))
    if (const char *reason = resizer.visit(op)) {
      eraseDeadOps(*model.getBody());
      return ResizeObstacle{op, reason};
    }
  resizer.replaceOutputs();
  model.setMicroBatchSize(batch);
  eraseDeadOps(*model.getBody());
  return std::nullopt;
}

} // namespace gpipe
