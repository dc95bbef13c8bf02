#include "Passes.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_BOUNDINDICESPASS
#include "gpipe/Passes.h.inc"

namespace {

/// Whether the result has each element of the op's operands, with its value.
bool keepsElements(Operation *op) {
  if (isa<nn::CastOp>(op))
    return nn::elementOf(op->getOperand(0)).isInteger(32) &&
           nn::elementOf(op->getResult(0)).isInteger(64);
  return isa<nn::ReshapeOp, nn::TransposeOp, nn::BroadcastOp, nn::ConcatOp>(op);
}

int64_t entriesOf(nn::GatherOp gather) { return nn::shapeOf(gather.getTable())[gather.getAxis()]; }

struct BoundIndices : impl::BoundIndicesPassBase<BoundIndices> {
  void runOnOperation() override {
    // For each value, the tightest lookup that all its elements reach.
    DenseMap<Value, nn::GatherOp> lookups;
    DenseMap<StringAttr, nn::GatherOp> byName;
    auto tighten = [](nn::GatherOp &known, nn::GatherOp other) {
      known = known && entriesOf(known) <= entriesOf(other) ? known : other;
    };
    for (Operation &op : llvm::reverse(*getOperation().getBody())) {
      if (auto gather = dyn_cast<nn::GatherOp>(op); gather && nn::sizeOf(gather) > 0)
        tighten(lookups[gather.getIndices()], gather);
      nn::GatherOp reached = op.getNumResults() == 1 ? lookups.lookup(op.getResult(0)) : nullptr;
      if (auto input = dyn_cast<nn::InputOp>(op); input && reached)
        tighten(byName[input.getNameAttr()], reached);
      else if (reached && keepsElements(&op))
        for (Value operand : op.getOperands())
          tighten(lookups[operand], reached);
    }

    for (auto input : getOperation().getOps<nn::InputOp>())
      if (nn::GatherOp gather = byName.lookup(input.getNameAttr())) {
        SmallVector<StringRef> nodes = nn::nodeNames(gather.getLoc());
        input.setEntries(entriesOf(gather));
        input.setLookup(nodes.empty() ? "" : nodes.front());
      }
  }
};

} // namespace
} // namespace gpipe
