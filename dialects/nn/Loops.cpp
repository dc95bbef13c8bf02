#include "nn/Loops.h"

using namespace mlir;

namespace gpipe::nn {

AdvanceOp advanceOf(CarryOp carry) {
  for (OpOperand *reader : readersOf(carry))
    if (auto advance = dyn_cast<AdvanceOp>(reader->getOwner());
        advance && reader == &advance.getCarryMutable())
      return advance;
  return {};
}

int64_t unusedLoopNumber(Block &block) {
  int64_t number = 0;
  for (auto edge : block.getOps<LoopEdge>())
    number = std::max(number, edge.getLoop().getNumber() + 1);
  return number;
}

Value entryOf(Builder &b, Value sequence, LoopAttr loop) {
  Shape shape(shapeOf(sequence));
  shape.front() = 1;
  return b.reshape(b.make<StepOp>(typeOf(sequence).clone(shape), sequence, loop),
                   shapeOf(sequence).drop_front());
}

Value stackEntries(Builder &b, Value entry, LoopAttr loop) {
  Shape shape{1};
  llvm::append_range(shape, shapeOf(entry));
  Value row = b.reshape(entry, shape);
  shape.front() = loop.getLength();
  return b.make<StackOp>(typeOf(entry).clone(shape), row, loop);
}

Loops::Loops(Block &block) {
  for (Operation &op : block) {
    LoopAttr loop;
    if (auto edge = dyn_cast<LoopEdge>(op))
      loop = edge.getLoop();
    else if (!loops.empty())
      for (Value operand : op.getOperands())
        loop = loop ? loop : of(operand);
    if (loop) {
      loops[&op] = loop;
      bodies[loop].push_back(&op);
    }
  }
}

void gatherLoops(Block &block) {
  Loops loops(block);
  if (loops.bodies.empty())
    return;
  DenseSet<Operation *> placed;
  auto place = [&](auto &self, Operation *op) -> void {
    if (placed.contains(op))
      return;
    ArrayRef<Operation *> group = op;
    if (LoopAttr loop = loops.of(op))
      group = loops.bodies.find(loop)->second;
    placed.insert_range(group);
    for (Operation *member : group)
      for (Value operand : member->getOperands())
        self(self, operand.getDefiningOp());
    for (Operation *member : group)
      member->moveBefore(&block, block.end());
  };
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(block)))
    place(place, op);
}

} // namespace gpipe::nn
