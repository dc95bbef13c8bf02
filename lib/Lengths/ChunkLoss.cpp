// Puts the logits, their loss and their gradient into one loop over chunks of rows.

#include "Batching/BatchStrides.h"
#include "Passes.h"
#include "nn/Loops.h"
#include "nn/Numbers.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_CHUNKLOSSPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// Every tensor here that has the rows has them first, unless it is a view.
class LossChunker {
public:
  LossChunker(MatmulOp head, int64_t chunk)
      : head(head), block(*head->getBlock()), rows(shapeOf(head).front()),
        classes(shapeOf(head).back()), chunk(chunk), b(&block, head.getLoc()),
        loop(LoopAttr::get(head.getContext(), unusedLoopNumber(block), rows, chunk, false, 0, 0)) {
    b.origin = originOf(head);
  }

  /// Leaves the model as it was if a chunk's gradient needs the loss of the others.
  void run() {
    findWideOps();
    if (!addOpsBetween())
      return;
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block)))
      if (body.contains(op) && !addToLoop(op))
        return;
    for (auto [whole, part] : exits) {
      Value stack = b.make<StackOp>(typeOf(whole).clone({rows, rowOf(whole)}),
                                    b.reshape(part, {chunk, rowOf(whole)}), loop);
      results.emplace_back(whole, b.reshape(stack, shapeOf(whole)));
    }
    for (auto [whole, result] : results) {
      moveToForwardPass(result.getDefiningOp());
      whole.replaceAllUsesWith(result);
    }
    for (Operation *op : body)
      kChunkRows.removeFrom(op);
    gatherLoops(block);
  }

private:
  int64_t rowOf(Value tensor) const { return sizeOf(tensor) / rows; }

  /// The rows' stride in a view of a tensor that has them.
  std::optional<int64_t> strideOf(Value value) const {
    Operation *op = value.getDefiningOp();
    if (!isView(op))
      return body.contains(op) && !sums.contains(op) ? std::optional(rowOf(value)) : std::nullopt;
    std::optional<int64_t> beneath = strideOf(op->getOperand(0));
    return beneath ? strideInResult(op->getOpOperand(0), *beneath, rows) : std::nullopt;
  }

  void add(Operation *op) {
    if (body.contains(op))
      return;
    // It is the gradient of a weight if it adds up the rows.
    for (OpOperand &operand : op->getOpOperands())
      if (std::optional<int64_t> stride = strideOf(operand.get());
          stride && (op->getNumResults() == 0 || !strideInResult(operand, *stride, rows)))
        sums.insert(op);
    body.insert(op);
  }

  void findWideOps() {
    auto isWide = [&](Value tensor) {
      return rankOf(tensor) > 1 && shapeOf(tensor).front() == rows && rowOf(tensor) >= classes;
    };
    add(head);
    for (size_t next = 0; next < body.size(); ++next) {
      Operation *op = body[next];
      if (sums.contains(op))
        continue;
      // A rank may have fewer classes than the model has features, and those are no logits.
      bool isGemm = isa<MatmulOp>(op), makesLogits = isGemm && phaseOf(op) == Phase::Forward;
      for (OpOperand &operand : op->getOpOperands())
        if (Value tensor = viewedTensor(operand.get());
            !makesLogits && isWide(tensor) && !isSource(tensor.getDefiningOp()) &&
            strideInOperand(operand, rowOf(op->getResult(0)), rows))
          add(tensor.getDefiningOp());
      if (isWide(op->getResult(0)) && (makesLogits || !isGemm))
        for (OpOperand *reader : readersOf(op->getResult(0)))
          add(reader->getOwner());
    }
  }

  bool addOpsBetween() {
    DenseSet<Operation *> after(body.begin(), body.end()), before = after;
    for (Operation &op : block)
      if (llvm::any_of(op.getOperands(),
                       [&](Value x) { return after.contains(x.getDefiningOp()); }))
        after.insert(&op);
    for (Operation &op : llvm::reverse(block))
      if (before.contains(&op))
        for (Value operand : op.getOperands())
          before.insert(operand.getDefiningOp());
    for (Operation &op : block)
      if (after.contains(&op) && before.contains(&op) && !isView(&op)) {
        add(&op);
        if (sums.contains(&op) &&
            llvm::any_of(op.getUsers(), [&](Operation *x) { return before.contains(x); }))
          return false;
      }
    return llvm::all_of(sums, [](Operation *op) {
      auto reduce = dyn_cast<ReduceOp>(op);
      return isa<MatmulOp>(op) || (reduce && reduce.getKind() == Reduction::Sum);
    });
  }

  Shape shapeOfChunk(Value tensor, int64_t axis) const {
    Shape shape(shapeOf(tensor));
    shape[axis] = shape[axis] / rows * chunk;
    return shape;
  }

  /// A chunk of `value`, whose rows have `stride`. Null if it cannot be had.
  Value chunkOf(Value value, int64_t stride) {
    std::optional<int64_t> axis = axisOfBatch(value, stride, rows);
    if (Value known = chunks.lookup({value, stride}); known || !axis)
      return known;
    Operation *op = value.getDefiningOp();
    Shape shape = shapeOfChunk(value, *axis);
    Value result;
    if (auto constant = dyn_cast<ConstantOp>(op); constant && uniformValue(value)) {
      result = b.constant(
          cast<DenseElementsAttr>(constant.getValue()).resizeSplat(typeOf(value).clone(shape)));
    } else if (isView(op)) {
      Operation *copy = repeat(op, stride, *axis);
      result = copy ? copy->getResult(0) : nullptr;
    } else if (stride == rowOf(value) && !body.contains(op)) {
      // All steps come first, so that they part no two kernels that could be one.
      OpBuilder::InsertionGuard guard(b.builder);
      if (first)
        b.builder.setInsertionPoint(first);
      result = b.make<StepOp>(typeOf(value).clone({chunk, stride}),
                              b.reshape(value, {rows, stride}), loop);
      result = b.reshape(result, shape);
    }
    return chunks[{value, stride}] = result;
  }

  /// On a chunk, where its result has the rows with `stride`, on `axis`.
  Operation *repeat(Operation *op, int64_t stride, int64_t axis) {
    SmallVector<Value> operands;
    for (OpOperand &operand : op->getOpOperands()) {
      std::optional<int64_t> own = strideInOperand(operand, stride, rows);
      bool mayLackRows = isa<BroadcastOp, MatmulOp, GatherOp>(op) && !strideOf(operand.get());
      if (!operands.emplace_back(own           ? chunkOf(operand.get(), *own)
                                 : mayLackRows ? operand.get()
                                               : nullptr))
        return nullptr;
    }
    Operation *copy = cloneOn(op, operands);
    for (OpResult result : copy->getResults())
      result.setType(typeOf(result).clone(shapeOfChunk(result, axis)));
    return copy;
  }

  Operation *cloneOn(Operation *op, ValueRange operands) {
    Operation *copy = b.builder.clone(*op);
    copy->setOperands(operands);
    kChunkRows.removeFrom(copy);
    b.tag(copy);
    first = first ? first : copy;
    return copy;
  }

  bool addSum(Operation *op) {
    SmallVector<Value> operands;
    for (OpOperand &operand : op->getOpOperands()) {
      Value whole = operand.get();
      // A GEMM adds up the last axis of its first operand, and the one before that of its second.
      std::optional<int64_t> stride =
          isa<MatmulOp>(op) ? innerSize(whole, rankOf(whole) - 1 - operand.getOperandNumber()) *
                                  (shapeOf(op->getOperand(0)).back() / rows)
                            : strideOf(whole);
      if (!stride || !operands.emplace_back(chunkOf(whole, *stride)))
        return false;
    }
    Value whole = op->getResult(0), part = cloneOn(op, operands)->getResult(0);
    // Inside the loop, the GEMM can still swap its operands instead.
    if (auto transpose = whole.hasOneUse() ? dyn_cast<TransposeOp>(*whole.user_begin()) : nullptr) {
      whole = transpose;
      part = b.transpose(part, transpose.getPermutation());
    }
    results.emplace_back(whole, b.make<TotalOp>(part.getType(), part, loop));
    return true;
  }

  bool addToLoop(Operation *op) {
    b.location = op->getLoc();
    if (sums.contains(op))
      return addSum(op);
    Value whole = op->getResult(0);
    bool hasRows = rankOf(whole) > 0 && shapeOf(whole).front() % rows == 0;
    Operation *copy = hasRows ? repeat(op, rowOf(whole), 0) : nullptr;
    if (!copy)
      return false;
    for (auto [own, part] : llvm::zip_equal(op->getResults(), copy->getResults())) {
      chunks[{own, rowOf(own)}] = part;
      if (llvm::any_of(readersOf(own), [&](OpOperand *x) { return !body.contains(x->getOwner()); }))
        exits.emplace_back(own, part);
    }
    return true;
  }

  /// What the backward pass brings to the loop depends on no loss, so it can come before it.
  void moveToForwardPass(Operation *op) {
    if (!moved.insert(op).second)
      return;
    bool isNew = op == first || first->isBeforeInBlock(op) || isa<StepOp>(op);
    if (!isView(op) && !isNew && phaseOf(op) == Phase::Forward)
      return;
    if (!isNew) {
      setPhase(op, Phase::Forward);
      kOrigin.removeFrom(op);
    }
    for (Value operand : op->getOperands())
      moveToForwardPass(operand.getDefiningOp());
  }

  MatmulOp head;
  Block &block;
  int64_t rows, classes, chunk;
  nn::Builder b;
  LoopAttr loop;
  llvm::SetVector<Operation *> body;
  DenseSet<Operation *> sums, moved;
  DenseMap<std::pair<Value, int64_t>, Value> chunks;
  /// The tensors that others read, each with its chunk; and each with what replaces it.
  SmallVector<std::pair<Value, Value>> exits, results;
  /// Of the loop's body, after its steps.
  Operation *first = nullptr;
};

struct ChunkLoss : impl::ChunkLossPassBase<ChunkLoss> {
  void runOnOperation() override {
    for (auto gemm : llvm::to_vector(getOperation().getOps<MatmulOp>()))
      if (IntegerAttr chunk = kChunkRows.of(gemm)) {
        LossChunker(gemm, chunk.getInt()).run();
        kChunkRows.removeFrom(gemm);
      }
    eraseDeadOps(*getOperation().getBody());
  }
};

} // namespace
} // namespace gpipe
