// Finds the bodies of loops, from the ops at their edges.

#pragma once

#include "nn/Builder.h"

#include "llvm/ADT/MapVector.h"

namespace gpipe::nn {

/// Whether its result is outside the loop that it belongs to.
inline bool leavesLoop(mlir::Operation *op) {
  return llvm::isa_and_present<StackOp, AdvanceOp, TotalOp>(op);
}

/// Whether its first operand is.
inline bool entersLoop(mlir::Operation *op) { return llvm::isa_and_present<StepOp, CarryOp>(op); }

/// Null for a carry that has none.
AdvanceOp advanceOf(CarryOp carry);
inline CarryOp carryOf(AdvanceOp advance) {
  return viewedTensor(advance.getCarry()).getDefiningOp<CarryOp>();
}

/// A number that no loop of `block` has.
int64_t unusedLoopNumber(mlir::Block &block);

/// The present step's entry of `sequence`, without the first axis; and all steps' entries.
mlir::Value entryOf(Builder &b, mlir::Value sequence, LoopAttr loop);
mlir::Value stackEntries(Builder &b, mlir::Value entry, LoopAttr loop);

/// An op is in a loop if it is an edge of it, or reads a value that is. Loops do not nest.
class Loops {
public:
  explicit Loops(mlir::Block &block);

  /// These are null outside all loops, and for ops that were made since.
  LoopAttr of(mlir::Operation *op) const { return loops.lookup(op); }
  LoopAttr of(mlir::Value value) const {
    return leavesLoop(value.getDefiningOp()) ? nullptr : of(value.getDefiningOp());
  }

  /// In the block's order.
  llvm::MapVector<LoopAttr, llvm::SmallVector<mlir::Operation *, 0>> bodies;

private:
  llvm::DenseMap<mlir::Operation *, LoopAttr> loops;
};

/// Puts each op after those that it reads, and the ops of each loop side by side.
void gatherLoops(mlir::Block &block);

} // namespace gpipe::nn
