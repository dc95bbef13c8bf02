#include "Views/Transposes.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

Value reapplyTransposed(nn::Builder &b, Operation *op, ValueRange operands,
                        ArrayRef<int64_t> permutation) {
  llvm::SaveAndRestore location(b.location, op->getLoc());
  Type type = typeOf(op->getResult(0)).clone(permute(shapeOf(op->getResult(0)), permutation));
  if (auto concat = dyn_cast<ConcatOp>(op))
    return b.concat(operands, invertPermutation(permutation)[concat.getAxis()]);
  if (auto pad = dyn_cast<PadOp>(op))
    return b.make<PadOp>(type, operands.front(), permute(pad.getBefore(), permutation));
  if (auto slice = dyn_cast<SliceOp>(op))
    return b.make<SliceOp>(type, operands.front(), permute(slice.getStarts(), permutation),
                           permute(slice.getSteps(), permutation));
  return b.reapply(op, operands);
}

Value transposeAtLeaves(nn::Builder &b, Value value, ArrayRef<int64_t> permutation, int depth) {
  constexpr int kDeepest = 32;
  if (llvm::is_sorted(permutation))
    return value;
  Operation *op = value.getDefiningOp();
  if (auto inner = dyn_cast<TransposeOp>(op); inner && value.hasOneUse())
    return transposeAtLeaves(b, inner.getInput(), permute(inner.getPermutation(), permutation),
                             depth);
  bool computes = isElementwise(op) || isa<ConcatOp, PadOp>(op);
  bool commutes = isa<SliceOp>(op) || (computes && value.hasOneUse() && phaseOf(op) == b.phase);
  if (!commutes || depth == kDeepest)
    return b.transpose(value, permutation);
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    // What a slice reads is in memory anyway.
    return isa<SliceOp>(op) ? b.transpose(operand, permutation)
                            : transposeAtLeaves(b, operand, permutation, depth + 1);
  });
  return reapplyTransposed(b, op, operands, permutation);
}

} // namespace gpipe
