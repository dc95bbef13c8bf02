#include "Splitting/Provenance.h"
#include "Batching/BatchStrides.h"
#include "nn/Collectives.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {

Provenance::Provenance(ModelOp model)
    : generates(kGeneration.isOn(model)), loops(*model.getBody()) {
  ArrayAttr packings = kPackings.of(model);
  for (Operation &op : *model.getBody()) {
    classify(&op);
    if (std::optional<Rows> own =
            packings && op.getNumResults() > 0 ? rowsOfResult(&op, packings) : std::nullopt)
      rows[op.getResult(0)] = *own;
  }
}

void Provenance::classify(Operation *op) {
  auto reads = [&](const DenseSet<Operation *> &ops) {
    return llvm::any_of(op->getOperands(),
                        [&](Value x) { return ops.contains(x.getDefiningOp()); });
  };
  if (isa<WeightOp, LoopEdge>(op) || reads(fromWeights))
    fromWeights.insert(op);
  if (isa<InputOp, LoopEdge>(op) || reads(fromData))
    fromData.insert(op);
  if (isa<IncomingGradientOp>(op) || (reads(formulas) && !isa<CustomGradientOp>(op)))
    formulas.insert(op);
  bool isCheap = !fromData.contains(op) || (!fromWeights.contains(op) && !isContraction(op));
  bool hasOnlyResults = op->getNumResults() > 0 && !isa<AccumulateOp, CustomGradientOp>(op);
  if (formulas.contains(op) ||
      (isCheap && hasOnlyResults &&
       llvm::all_of(op->getOperands(), [&](Value x) { return isOnDemand(x); })))
    onDemand.insert(op);
}

std::optional<Provenance::Rows> Provenance::rowsOfResult(Operation *op, ArrayAttr packings) const {
  Value result = op->getResult(0);
  if (std::optional<int> number = packingWithRows(op)) {
    int64_t stride = cast<PackingAttr>(packings[*number]).getRanks();
    return Rows{stride, sizeOf(result) / stride};
  }
  for (OpOperand &operand : op->getOpOperands()) {
    auto own = rows.find(operand.get());
    if (own == rows.end())
      continue;
    auto [stride, sets] = own->second;
    if (auto collective = dyn_cast<CollectiveOp>(op)) {
      CollectiveAttr call = collective.getCall();
      return Rows{call.getJoins() == Joins::Input    ? stride / call.getRanks()
                  : call.getJoins() == Joins::Result ? stride * call.getRanks()
                                                     : stride,
                  sets};
    }
    if (isa<CustomGradientOp>(op) && shapeOf(operand.get()) == shapeOf(result))
      return own->second;
    if (isa<AttentionOp, CachedAttentionOp, ConvOp>(op))
      return operand.getOperandNumber() == 0 ? std::optional(Rows{sizeOf(result) / sets, sets})
                                             : std::nullopt;
    if (std::optional<int64_t> moved = strideInResult(operand, stride, sets))
      return Rows{*moved, sets};
  }
  return std::nullopt;
}

bool Provenance::dividesRows(Value value, Distribution split) const {
  auto own = rows.find(value);
  return split.isSplit() && own != rows.end() && own->second.stride % split.period() != 0 &&
         split.unit % (own->second.stride * own->second.sets) != 0;
}

bool Provenance::allows(Value value, Distribution held, const RankAxis &axis) const {
  if (!held.isSplit())
    return !held.isPartial || isFloat(value);
  if (!axisOf(value, held))
    return false;
  if (!dividesRows(value, held))
    return true;
  auto [stride, sets] = rows.at(value);
  return !generates && !axis.pads(held) && held.period() == sizeOf(value) &&
         stride * sets == sizeOf(value) && stride % axis.ranks == 0;
}

} // namespace gpipe
