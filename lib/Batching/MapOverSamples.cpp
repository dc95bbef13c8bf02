// Batches a model of one sample, by each op's dimension rule.
//
// A tensor that differs from sample to sample holds the samples one after the other, in one of two
// shapes. Stacked, it has a new first axis. Merged, its own first axis is longer, which is what an
// export with a symbolic batch would have: GEMMs are tall, and later passes find their patterns.
// All other tensors, such as the weights, stay as they are.

#include "Batching/BatchStrides.h"
#include "Batching/Rebatch.h"
#include "Import/Ops/Compositions.h"
#include "Support/Errors.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

Shape prepend(int64_t first, ArrayRef<int64_t> rest) {
  Shape all{first};
  llvm::append_range(all, rest);
  return all;
}

/// For a tensor with one axis more than `like`.
Shape swapOfFirstAxes(Value like) {
  Shape order = axisRange(0, rankOf(like) + 1);
  std::swap(order[0], order[1]);
  return order;
}

class SampleMapper {
public:
  explicit SampleMapper(int64_t batch) : batch(batch) {}

  void visit(Operation *op) {
    nn::Builder b = builderAfter(op);
    if (auto input = dyn_cast<InputOp>(op))
      return mapInput(b, input);
    if (auto output = dyn_cast<OutputOp>(op))
      return mapOutput(output);
    // Each sample gets its own draws, whatever they are applied to.
    if (!isa<DropoutOp, NoiseOp>(op) &&
        llvm::none_of(op->getOperands(), [&](Value x) { return varies(x); }))
      return;
    if (isa<AssignOp, CustomGradientOp>(op))
      throw FixedBatchError(describe(op), " needs the batch of 1 that the model was exported with");
    if (nn::dependsOnMode(op))
      return mapTrainingOp(b, op);
    SmallVector<Value> results = mapOp(b, op);
    for (auto [original, result] : llvm::zip_equal(op->getResults(), results))
      batched[original] = b.reshape(result, mergedShape(original));
  }

private:
  bool varies(Value value) const { return batched.contains(value); }
  Shape stackedShape(Value value) const { return prepend(batch, shapeOf(value)); }

  Shape mergedShape(Value value) const {
    ArrayRef<int64_t> shape = shapeOf(value);
    return shape.empty() ? Shape{batch} : prepend(batch * shape.front(), shape.drop_front());
  }

  Value stacked(nn::Builder &b, Value value) const {
    if (varies(value))
      return b.reshape(batched.at(value), stackedShape(value));
    // One broadcast instead of two, so that a bias's gradient is one sum.
    auto broadcast = value.getDefiningOp<BroadcastOp>();
    return b.broadcast(broadcast ? broadcast.getInput() : value, stackedShape(value));
  }

  Value merged(nn::Builder &b, Value value) const {
    if (varies(value))
      return batched.at(value);
    auto broadcast = value.getDefiningOp<BroadcastOp>();
    Value small = broadcast ? broadcast.getInput() : value;
    if (rankOf(small) == 0 || shapeOf(small).front() == 1)
      return b.broadcast(small, mergedShape(value));
    return b.reshape(stacked(b, value), mergedShape(value));
  }

  void mapInput(nn::Builder &b, InputOp input) {
    std::optional<uint64_t> axis = input.getBatchAxis();
    if (!axis)
      return;
    Shape shape(shapeOf(input));
    shape[*axis] = batch;
    Value samples = repeatOp(b, input, {}, [&](Value) { return shape; })->getResult(0);
    batched[input] =
        b.reshape(b.moveAxis(samples, static_cast<int64_t>(*axis), 0), mergedShape(input));
  }

  void mapOutput(OutputOp output) {
    nn::Builder b(output);
    Value value = output.getValue();
    bool leadsWithOne = rankOf(value) > 0 && shapeOf(value).front() == 1;
    if (!leadsWithOne && !varies(value))
      return;
    output.getValueMutable().assign(leadsWithOne ? merged(b, value) : stacked(b, value));
    output.setBatchAxis(0);
  }

  /// Running statistics are the whole batch's, so only the first operand is batched.
  void mapTrainingOp(nn::Builder &b, Operation *op) {
    SmallVector<Value> operands(op->getOperands());
    operands.front() = merged(b, operands.front());
    auto isBatched = [&](OpResult result) {
      return result.getResultNumber() == 0 || isa<DropoutOp>(op);
    };
    Operation *copy = repeatOp(b, op, operands, [&](OpResult result) {
      return isBatched(result) ? mergedShape(result) : Shape(shapeOf(result));
    });
    setSampleStride(copy, sizeOf(op->getOperand(0)));
    for (auto [original, result] : llvm::zip_equal(op->getResults(), copy->getResults()))
      if (isBatched(original))
        batched[original] = result;
      else
        original.replaceAllUsesWith(result);
  }

  SmallVector<Value> mapOp(nn::Builder &b, Operation *op) {
    if (isa<ReshapeOp>(op))
      return {batched.at(op->getOperand(0))};
    if (isa<GatherOp, ScatterAddOp>(op) && varies(op->getOperand(0)) && varies(op->getOperand(1)))
      return {lookUpOwnEntries(b, op)};
    if (isa<StepOp, StackOp>(op)) { // The steps stay first.
      auto stepsFirst = [&](Value x) { return permute(stackedShape(x), swapOfFirstAxes(x)); };
      Value input = b.transpose(stacked(b, op->getOperand(0)), swapOfFirstAxes(op->getOperand(0)));
      return {b.moveAxis(repeatOp(b, op, input, stepsFirst)->getResult(0), 1, 0)};
    }
    if (std::optional<SmallVector<Value>> operands = mergedOperands(b, op))
      return repeatOp(b, op, *operands, [&](Value x) { return mergedShape(x); })->getResults();

    using Results = SmallVector<Value>;
    return TypeSwitch<Operation *, Results>(op)
        .Case<GatherOp, ScatterAddOp>([&](auto lookup) { return Results{mapLookup(b, lookup)}; })
        .Case([&](MatmulOp gemm) -> Results {
          if (varies(gemm.getLhs()))
            return repeatStacked(b, op)->getResults();
          // A shared matrix on the left: transposed, this too is one tall GEMM.
          Value columns = b.swapLastAxes(stacked(b, gemm.getRhs()));
          int64_t width = shapeOf(columns)[1];
          Value tall = b.reshape(columns, {batch * width, shapeOf(columns)[2]});
          tall = b.matmul(tall, b.swapLastAxes(gemm.getLhs()));
          return {b.swapLastAxes(b.reshape(tall, {batch, width, shapeOf(tall)[1]}))};
        })
        .Case([&](RemapsAxes) -> Results { return repeatStacked(b, op)->getResults(); })
        .Default([&](Operation *) { return repeatForEachSample(b, op); });
  }

  /// The operands on which `op` works unchanged, if it treats its first axis as a batch anyway.
  std::optional<SmallVector<Value>> mergedOperands(nn::Builder &b, Operation *op) const {
    auto isAlongFirstAxis = [&](OpOperand &operand) {
      return isElementwise(op) || (rankOf(operand.get()) > 0 && axisInResult(operand, 0) == 0);
    };
    for (OpOperand &operand : op->getOpOperands())
      if (varies(operand.get()) && !isAlongFirstAxis(operand))
        return std::nullopt;
    return llvm::map_to_vector(op->getOpOperands(), [&](OpOperand &operand) {
      return isAlongFirstAxis(operand) ? merged(b, operand.get()) : operand.get();
    });
  }

  Operation *repeatStacked(nn::Builder &b, Operation *op) const {
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value x) { return stacked(b, x); });
    Operation *copy = repeatOp(b, op, operands, [&](Value x) { return stackedShape(x); });
    if (auto remaps = dyn_cast<RemapsAxes>(copy))
      remaps.remapAxes(prepend(kNewAxis, axisRange(0, rankOf(op->getResult(0)))));
    return copy;
  }

  Value mapLookup(nn::Builder &b, GatherOp gather) const {
    auto axis = static_cast<int64_t>(gather.getAxis());
    if (varies(gather.getTable()))
      return b.gather(stacked(b, gather.getTable()), gather.getIndices(), axis + 1);
    return b.moveAxis(b.gather(gather.getTable(), stacked(b, gather.getIndices()), axis), axis, 0);
  }

  Value mapLookup(nn::Builder &b, ScatterAddOp scatter) const {
    if (varies(scatter.getIndices()))
      return lookUpOwnEntries(b, scatter);
    return b.make<ScatterAddOp>(typeOf(scatter).clone(stackedShape(scatter)),
                                stacked(b, scatter.getUpdates()), scatter.getIndices(),
                                scatter.getAxis() + 1);
  }

  /// Each sample has its own table and indices. The tables are joined, and the indices moved.
  Value lookUpOwnEntries(nn::Builder &b, Operation *op) const {
    auto gather = dyn_cast<GatherOp>(op);
    auto axis = static_cast<int64_t>(gather ? gather.getAxis() : cast<ScatterAddOp>(op).getAxis());
    Shape joined(shapeOf(gather ? op->getOperand(0) : op->getResult(0))), apart = joined;
    int64_t entries = joined[axis];
    auto stride = static_cast<double>(entries);
    joined[axis] *= batch;
    apart.insert(apart.begin() + axis, batch);

    Value index = stacked(b, op->getOperand(1));
    Value wrapped = b.add(index, stride);
    index = b.select(b.compare(Predicate::Lt, index, 0), wrapped, index);
    Value isValid = isWithin(b, index, entries);
    index = b.add(index, b.mul(b.positions(shapeOf(index), 0, elementOf(index)), stride));
    // A bad index must not land in another sample's table. One past the end gets it reported.
    index = b.select(isValid, index, b.fullLike(index, static_cast<double>(joined[axis])));

    Value data = b.moveAxis(stacked(b, op->getOperand(0)), 0, axis);
    if (gather)
      return b.moveAxis(b.gather(b.reshape(data, joined), index, axis), axis, 0);
    Value sums = b.make<ScatterAddOp>(typeOf(data).clone(joined), data, index, axis);
    return b.moveAxis(b.reshape(sums, apart), axis, 0);
  }

  /// For what no one call can do, such as a convolution with a filter for each sample.
  SmallVector<Value> repeatForEachSample(nn::Builder &b, Operation *op) const {
    SmallVector<SmallVector<Value>> pieces(op->getNumResults());
    for (int64_t sample = 0; sample < batch; ++sample) {
      auto operands = llvm::map_to_vector(op->getOperands(), [&](Value x) {
        return varies(x) ? b.reshape(b.slice(stacked(b, x), 0, sample, 1), shapeOf(x)) : x;
      });
      Operation *copy = repeatOp(b, op, operands, [](Value x) { return Shape(shapeOf(x)); });
      for (auto [list, result] : llvm::zip_equal(pieces, copy->getResults()))
        list.push_back(b.reshape(result, prepend(1, shapeOf(result))));
    }
    return llvm::map_to_vector(pieces, [&](ArrayRef<Value> list) { return b.concat(list, 0); });
  }

  int64_t batch;
  /// In the merged shape.
  DenseMap<Value, Value> batched;
};

} // namespace

void mapOverSamples(ModelOp model, int64_t batch) {
  SampleMapper mapper(batch);
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(*model.getBody())))
    mapper.visit(op);
  model.setMicroBatchSize(batch);
  eraseDeadOps(*model.getBody());
}

} // namespace gpipe
