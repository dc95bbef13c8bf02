#include "Batching/SplitLoss.h"

#include "Batching/Rebatch.h"
#include "Import/Ops/Compositions.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

SplitLoss::SplitLoss(ModelOp probe, const TrackedBatch &tracked, const GraphLoss &loss)
    : tracked(tracked), loss(loss) {
  OutputOp output = findOutput(probe, loss.output);
  result = output ? viewedTensor(output.getValue()) : Value();
  if (tracked.totals.empty())
    return;
  if (!result || !llvm::all_of(*probe.getBody(), [&](Operation &op) { return visit(&op); }) ||
      (fromShares.contains(result) && sizeOf(output.getValue()) != 1)) {
    mixer = shares.empty() ? tracked.totals.front() : shares.front();
    return;
  }
  BinaryOp last = asBinary(result, BinaryKind::Div);
  isQuotient = last && shares.size() == 1 && counts.size() == 1 && sizeOf(result) == 1 &&
               isPlainTotal(last.getLhs()) && isPlainTotal(last.getRhs()) &&
               fromShares.contains(last.getLhs()) && !fromCounts.contains(last.getLhs());
}

/// Returns false if `op` does something with a sum that it could not do with each share of it.
bool SplitLoss::visit(Operation *op) {
  auto reads = [&](const DenseSet<Value> &values) {
    return llvm::any_of(op->getOperands(), [&](Value x) { return values.contains(x); });
  };
  auto weight = dyn_cast<WeightOp>(op);
  auto input = dyn_cast<InputOp>(op);
  // A count is computed for the whole step, so one that takes a layer is no count either.
  if (reads(learnt) || isContraction(op) || nn::dependsOnMode(op) || isa<LoopEdge>(op) ||
      (weight && weight.getRole() == WeightRole::Trained && loss.predictions.empty()) ||
      (input && llvm::is_contained(loss.predictions, input.getName())))
    learnt.insert_range(op->getResults());
  if (op->getNumResults() == 0)
    return isa<OutputOp>(op) || !reads(fromShares);

  Value own = op->getResult(0);
  auto total = dyn_cast<ReduceOp>(op);
  bool isTotal = total && tracked.strides.contains(total.getInput()) &&
                 !tracked.strides.contains(own) && llvm::is_contained(tracked.totals, total);
  bool isShare = isTotal && learnt.contains(own);
  if (isTotal)
    (isShare ? shares : counts).push_back(total);
  if (reads(fromCounts) || (isTotal && !isShare))
    fromCounts.insert_range(op->getResults());
  BinaryOp division = asBinary(own, BinaryKind::Div);
  if (isShare || (reads(undivided) && !(division && fromCounts.contains(division.getRhs()))))
    undivided.insert(own);
  if (isShare || reads(fromShares))
    fromShares.insert_range(op->getResults());
  return !reads(fromShares) || (!tracked.strides.contains(own) && isAffine(op));
}

bool SplitLoss::isAffine(Operation *op) {
  auto isShare = [&](Value x) { return fromShares.contains(x); };
  if (auto unary = dyn_cast<UnaryOp>(op))
    return unary.getKind() == UnaryKind::Neg || unary.getKind() == UnaryKind::Copy;
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return reduce.getKind() == Reduction::Sum;
  auto binary = dyn_cast<BinaryOp>(op);
  if (binary && binary.getKind() == BinaryKind::Mul)
    return !llvm::all_of(op->getOperands(), isShare);
  if (binary && binary.getKind() == BinaryKind::Div)
    return !isShare(binary.getRhs());
  addsOtherTerms |= !llvm::all_of(op->getOperands(), isShare);
  if (binary)
    return binary.getKind() == BinaryKind::Add || binary.getKind() == BinaryKind::Sub;
  return isView(op) || isa<ConcatOp, PadOp, SelectOp, DetachOp>(op);
}

/// Whether `value` is a sum over the batch and nothing more.
bool SplitLoss::isPlainTotal(Value value) const {
  Operation *op = value.getDefiningOp();
  auto reduce = dyn_cast<ReduceOp>(op);
  if (reduce && llvm::is_contained(tracked.totals, reduce))
    return true;
  bool addsUp = reduce ? reduce.getKind() == Reduction::Sum : isa<ReshapeOp>(op);
  bool widens = isa<CastOp>(op) && isFloat(value);
  return (addsUp || widens) && isPlainTotal(op->getOperand(0));
}

void SplitLoss::countOverStep(const WholeBatch &batch, const Counterparts &own,
                              const Counterparts &step) const {
  auto whole = step.ops.at(counts.front())->getParentOfType<ModelOp>();
  WholeBatch onePiece(whole, 1);
  onePiece.applyFactors(step);
  for (ReduceOp count : counts)
    onePiece.skipPadding(cast<ReduceOp>(step.ops.at(count)), tracked.strides.at(count.getInput()));
  for (ReduceOp count : counts) {
    nn::Builder b(own.ops.at(count));
    own.ops.at(count)->getResult(0).replaceAllUsesWith(
        batch.computeOverStep(b, step.ops.at(count)->getResult(0)));
  }
}

void SplitLoss::apply(ModelOp model, const Counterparts &own, const Counterparts &step,
                      int64_t pieces) const {
  WholeBatch batch(model, pieces);
  for (ReduceOp total : tracked.totals)
    batch.skipPadding(cast<ReduceOp>(own.ops.at(total)), tracked.strides.at(total.getInput()));
  bool takesQuotient = isQuotient && own.factors.empty();
  if (!takesQuotient && !counts.empty() && pieces > 1)
    countOverStep(batch, own, step);
  if (!fromShares.contains(result))
    return;

  OutputOp output = findOutput(model, loss.output);
  nn::Builder b(output);
  Value sum, count;
  if (takesQuotient) {
    Operation *quotient = own.ops.at(result.getDefiningOp());
    sum = b.reshape(quotient->getOperand(0), {});
    count = b.reshape(quotient->getOperand(1), {});
  } else if (addsOtherTerms || !counts.empty() || !own.factors.empty()) {
    for (ReduceOp share : shares) {
      Value part = own.ops.at(share)->getResult(0);
      nn::Builder after = builderAfter(part.getDefiningOp());
      Value samples = batch.ownSamples(after);
      samples = after.binary(BinaryKind::Max, samples, after.fullLike(samples, 1));
      Value estimate = after.mul(part, after.div(batch.allSamples(after), samples));
      part.replaceAllUsesExcept(estimate, estimate.getDefiningOp());
    }
    count = batch.ownSamples(b);
    sum = b.mul(b.reshape(output.getValue(), {}), count);
  } else {
    sum = b.reshape(output.getValue(), {});
    count = b.fullLike(sum, 0); // Nothing is divided by that, so a plain sum stays one.
  }
  auto quotient = b.create<BinaryOp>(BinaryKind::Div, sum, count);
  nn::kBatchQuotient.mark(quotient);
  output.getValueMutable().assign(quotient);
}

} // namespace gpipe
