#include "Transforms/Probabilities.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

Squashing squashingOf(Value tensor) {
  Operation *op = viewedTensor(tensor).getDefiningOp();
  if (isa<ConcatOp>(op)) {
    auto parts = llvm::map_to_vector(op->getOperands(), squashingOf);
    return llvm::all_equal(parts) ? parts.front() : Squashing::None;
  }
  if (auto unary = dyn_cast<UnaryOp>(op); unary && unary.getKind() == UnaryKind::Sigmoid)
    return Squashing::Sigmoid;
  return isa<SoftmaxOp>(op) ? Squashing::Softmax : Squashing::None;
}

bool isSoftmaxAlong(Value tensor, int64_t axis) {
  Operation *op = tensor.getDefiningOp();
  if (isa<SoftmaxOp>(op))
    return axis == rankOf(tensor) - 1;
  if (auto transpose = dyn_cast<TransposeOp>(op))
    return isSoftmaxAlong(transpose.getInput(), transpose.getPermutation()[axis]);
  if (!isView(op) && !isa<ConcatOp>(op))
    return false;
  ArrayRef<int64_t> shape = shapeOf(tensor);
  return llvm::all_of(op->getOperands(), [&](Value input) {
    return llvm::any_of(llvm::seq(rankOf(input)), [&](int64_t own) {
      bool isSameAxis = isa<ReshapeOp>(op) ? product(shapeOf(input).drop_front(own)) ==
                                                 product(shape.drop_front(axis))
                                           : own == axis;
      return isSameAxis && shapeOf(input)[own] == shape[axis] && isSoftmaxAlong(input, own);
    });
  });
}

Value logitsOf(nn::Builder &b, Value tensor) {
  if (squashingOf(tensor) == Squashing::None)
    return tensor;
  Operation *op = viewedTensor(tensor).getDefiningOp();
  auto concat = dyn_cast<ConcatOp>(op);
  if (!concat)
    return b.viewLike(tensor, op->getOperand(0));
  auto parts = llvm::map_to_vector(op->getOperands(), [&](Value x) { return logitsOf(b, x); });
  return b.viewLike(tensor, b.concat(parts, static_cast<int64_t>(concat.getAxis())));
}

} // namespace gpipe
