#include "Passes.h"
#include "nn/Builder.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_STOREBYTESPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// Null if any storage will do.
Type storageWantedBy(OpOperand &operand) {
  Operation *op = operand.getOwner();
  unsigned number = operand.getOperandNumber();
  if (isa<MatmulOp>(op) || (isa<QuantizedMatmulOp>(op) && number == 1))
    return IntegerType::get(op->getContext(), 8,
                            isa<MatmulOp>(op) && number == 1 ? IntegerType::Signed
                                                             : IntegerType::Unsigned);
  if (isa<CollectiveOp>(op))
    return storageOf(op->getResult(0));
  if (isFusable(op) || (isa<GatherOp>(op) && number == 0))
    return {};
  return elementOf(operand.get());
}

struct StoreBytes : impl::StoreBytesPassBase<StoreBytes> {
  void runOnOperation() override {
    DenseMap<std::pair<Value, Type>, Value> copies;
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(*getOperation().getBody()))) {
      if (auto lookup = dyn_cast<GatherOp>(op); lookup && !isFloat(lookup))
        setStorage(op, storageOf(lookup.getTable()));
      for (OpOperand &operand : op->getOpOperands()) {
        Value tensor = viewedTensor(operand.get());
        Type wanted = isView(op) || isFloat(tensor) ? nullptr : storageWantedBy(operand);
        if (!wanted || wanted == storageOf(tensor))
          continue;
        Value &copy = copies[{tensor, wanted}];
        if (!copy) {
          // Beside the op that computes the tensor, so that one kernel writes just the copy.
          Operation *producer = tensor.getDefiningOp();
          nn::Builder b(isSource(producer) ? op : producer);
          b.builder.setInsertionPointAfter(producer);
          copy = b.create<UnaryOp>(UnaryKind::Copy, tensor);
          setStorage(copy.getDefiningOp(), wanted);
        }
        operand.set(nn::Builder(op).viewLike(operand.get(), copy));
      }
    }
    eraseDeadOps(*getOperation().getBody());
  }
};

} // namespace
} // namespace gpipe
