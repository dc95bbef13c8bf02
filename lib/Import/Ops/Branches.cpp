#include "Import/Ops/Branches.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

void confineBranch(Operation *last, Value isTaken) {
  auto ops = llvm::to_vector(llvm::make_pointer_range(
      llvm::make_range(std::next(last->getIterator()), last->getBlock()->end())));
  DenseSet<Operation *> inside(ops.begin(), ops.end());
  for (Operation *op : ops) {
    if (isa<AssignOp, BatchNormOp>(op))
      throw Error("a branch that depends on the data cannot update a buffer");
    nn::Builder b(op);
    for (OpOperand &operand : op->getOpOperands()) {
      Operation *source = viewedTensor(operand.get()).getDefiningOp();
      bool isIndex = isa<GatherOp, ScatterAddOp>(op) && operand.getOperandNumber() == 1;
      // A gradient of zero can turn into NaN in the branch, so each way out of it has a select. A
      // layer's weights are read as they are, and the select is on its result.
      bool leaves = isContraction(source) || (!inside.contains(source) && !isa<WeightOp>(source)) ||
                    (isa<WeightOp>(source) && isElementwise(op));
      if (!isa<ConstantOp>(source) && !isView(op) && sizeOf(operand.get()) > 0 &&
          (isIndex || (isFloat(operand.get()) && leaves)))
        operand.set(b.keepIf(isTaken, operand.get()));
    }
  }
}

GraphValue chooseBetween(Sizes &sizes, Value condition, const GraphValue &first,
                         const GraphValue &second) {
  if (!first.tensor || !second.tensor || rankOf(first.tensor) != rankOf(second.tensor))
    throw Error("its condition depends on the data, so its branches must give tensors of one rank; "
                "if it depends on an input alone, fix that with --constant");
  nn::Builder &b = sizes.b;
  AxisSizes both = Sizes::of(first), room;
  for (auto [own, other] : llvm::zip_equal(both, Sizes::of(second))) {
    if (own.bound != other.bound || own.count != other.count)
      own = sizes.found(b.select(condition, sizes.countOf(own), sizes.countOf(other)),
                        static_cast<double>(std::max(own.bound, other.bound)));
    room.push_back({own.bound});
  }
  Value one = sizes.bounded(first.tensor, room).tensor;
  GraphValue result =
      sizes.bounded(b.select(condition, one, sizes.bounded(second.tensor, room).tensor), both);
  result.element = first.element;
  result.mayWrap = first.mayWrap || second.mayWrap;
  return result;
}

} // namespace gpipe
