#include "Sharding/UpdateKernels.h"

using namespace mlir;

namespace gpipe {
namespace {

/// What a load or a store goes over: one element, one for each row, or one for each point.
enum class Reach : uint8_t { Scalar, Rows, Space, Other };

Value bufferOf(Operation *op) { return op->getOperand(isa<pipe::LoadOp>(op) ? 0 : 1); }

/// Whether `op` walks through all of its buffer in order, along the first `axes` of the space.
bool walks(Operation *op, size_t axes) {
  ArrayRef<int64_t> space = cast<pipe::KernelOp>(op->getParentOp()).getSpace();
  pipe::AccessAttr access = pipe::accessOf(op);
  int64_t elements = 1;
  for (size_t axis : llvm::reverse(llvm::seq(space.size()))) {
    if (space[axis] > 1 && access.getStrides()[axis] != (axis < axes ? elements : 0))
      return false;
    elements *= axis < axes ? space[axis] : 1;
  }
  return access.getOffset() == 0 &&
         cast<MemRefType>(bufferOf(op).getType()).getNumElements() == elements;
}

Reach reachOf(Operation *op) {
  auto kernel = cast<pipe::KernelOp>(op->getParentOp());
  if (auto load = dyn_cast<pipe::LoadOp>(op); load && load.getGuard())
    return Reach::Other;
  if (walks(op, 0))
    return Reach::Scalar;
  if (walks(op, kernel.getSpace().size()))
    return Reach::Space;
  return walks(op, kernel.getParallelSpace().size()) ? Reach::Rows : Reach::Other;
}

bool isSum(Operation *op) {
  auto reduce = dyn_cast_if_present<pipe::ReduceOp>(op);
  return reduce && reduce.getKind() == nn::Reduction::Sum;
}

bool suitsElementwise(Operation &op) {
  if (isa<pipe::LoadOp>(op))
    return reachOf(&op) == Reach::Scalar || reachOf(&op) == Reach::Space;
  if (auto store = dyn_cast<pipe::StoreOp>(op))
    return reachOf(&op) == (isSum(store.getValue().getDefiningOp()) ? Reach::Rows : Reach::Space);
  if (isa<pipe::ReduceOp>(op))
    return isSum(&op) && llvm::all_of(op.getUsers(), llvm::IsaPred<pipe::StoreOp>);
  return !isa<pipe::IndexOp>(op);
}

bool suitsTotal(Operation &op) {
  if (isa<pipe::LoadOp>(op) && reachOf(&op) == Reach::Space)
    return llvm::all_of(op.getUsers(), isSum);
  if (isa<pipe::LoadOp, pipe::StoreOp>(op))
    return reachOf(&op) == Reach::Scalar;
  if (auto reduce = dyn_cast<pipe::ReduceOp>(op)) {
    auto load = reduce.getInput().getDefiningOp<pipe::LoadOp>();
    return load && reachOf(load) == Reach::Space;
  }
  return !isa<pipe::IndexOp>(op);
}

} // namespace

UpdateForm formOfUpdate(pipe::KernelOp kernel, int64_t weightElements) {
  if (nn::product(kernel.getSpace()) == weightElements)
    return llvm::all_of(*kernel.getBody(), suitsElementwise) ? UpdateForm::Elementwise
                                                             : UpdateForm::Other;
  bool isTotal =
      nn::product(kernel.getParallelSpace()) == 1 && llvm::all_of(*kernel.getBody(), suitsTotal);
  return isTotal ? UpdateForm::Total : UpdateForm::Other;
}

pipe::KernelOp shrinkToShard(pipe::KernelOp kernel, UpdateForm form, int64_t shardElements) {
  pipe::KernelOp copy = kernel.clone();
  int64_t rows = shardElements / kShardRow;
  nn::Shape space{shardElements};
  if (form == UpdateForm::Total)
    space = {1, rows};
  else if (kernel.getRowRank() > 0)
    space = {rows, kShardRow};
  copy.setSpace(space);
  copy.setRowRank(static_cast<int>(space.size()) - 1);

  for (auto [original, op] : llvm::zip(*kernel.getBody(), *copy.getBody())) {
    if (!isa<pipe::LoadOp, pipe::StoreOp>(op))
      continue;
    Reach reach = reachOf(&original);
    size_t axes = reach == Reach::Space ? space.size() : (reach == Reach::Rows ? 1 : 0);
    nn::Shape strides(space.size());
    int64_t elements = 1;
    for (size_t axis : llvm::reverse(llvm::seq(axes))) {
      strides[axis] = space[axis] > 1 ? elements : 0;
      elements *= space[axis];
    }
    auto access = pipe::AccessAttr::get(kernel.getContext(), 0, strides);
    if (auto load = dyn_cast<pipe::LoadOp>(op))
      load.setAccessAttr(access);
    else
      cast<pipe::StoreOp>(op).setAccessAttr(access);
    Value buffer = bufferOf(&op);
    buffer.setType(cast<MemRefType>(buffer.getType()).clone({elements}));
  }
  return copy;
}

} // namespace gpipe
