#include "Views/Transposes.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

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
  return b.reapplyTransposed(op, operands, permutation);
}

} // namespace gpipe
