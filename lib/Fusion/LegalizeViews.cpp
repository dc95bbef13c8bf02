#include "Fusion/LegalizeViews.h"

#include "Fusion/LibraryCalls.h"
#include "Passes.h"
#include "Views/Layout.h"
#include "Views/Transposes.h"
#include "nn/Builder.h"
#include "nn/Loops.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_LEGALIZEVIEWSPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// A library writes its result contiguously, but reads transposes for free.
void transposeOperandsInstead(TransposeOp transpose) {
  auto matmul = transpose.getInput().getDefiningOp<MatmulOp>();
  ArrayRef<int64_t> permutation = transpose.getPermutation();
  int64_t rank = rankOf(transpose);
  if (!matmul || !matmul->hasOneUse() || permutation.back() != rank - 2 ||
      !llvm::is_sorted(permutation.drop_back()))
    return;
  nn::Builder b(matmul);
  Value lhs = b.swapLastAxes(matmul.getRhs());
  transpose.replaceAllUsesWith(b.matmul(lhs, b.swapLastAxes(matmul.getLhs())));
}

/// The axes that `reduce` keeps, and then those that it combines.
Shape rowsLastOrder(ReduceOp reduce) {
  Shape order = axisRange(0, rankOf(reduce));
  std::stable_partition(order.begin(), order.end(),
                        [&](int64_t axis) { return shapeOf(reduce)[axis] > 1; });
  return order;
}

bool reducesRows(ReduceOp reduce) {
  Shape order = rowsLastOrder(reduce);
  llvm::erase_if(order, [&](int64_t axis) { return shapeOf(reduce.getInput())[axis] == 1; });
  return llvm::is_sorted(order);
}

/// Whether `tensor` is a negation or a product that only pads need. Both keep zeros.
bool commutesWithPads(Value tensor, Phase phase) {
  auto unary = tensor.getDefiningOp<UnaryOp>();
  auto binary = tensor.getDefiningOp<BinaryOp>();
  bool keepsZeros = (unary && unary.getKind() == UnaryKind::Neg) ||
                    (binary && binary.getKind() == BinaryKind::Mul);
  return keepsZeros && phaseOf(tensor.getDefiningOp()) == phase &&
         llvm::all_of(readersOf(tensor), [&](OpOperand *reader) {
           Operation *op = reader->getOwner();
           return isa<PadOp>(op) ? phaseOf(op) == phase
                                 : isa<UnaryOp>(op) && commutesWithPads(op->getResult(0), phase);
         });
}

/// A pad reads from memory. Padding the operands of the op before it instead keeps a rotary
/// embedding, and its gradient, in one kernel.
Value padAtLeaves(nn::Builder &b, PadOp pad, Value input, const DenseSet<Value> &commuting) {
  Value tensor = viewedTensor(input);
  if (!commuting.contains(tensor))
    return b.make<PadOp>(pad.getType(), input, pad.getBefore());
  Operation *op = tensor.getDefiningOp();
  return b.reapply(op, llvm::map_to_vector(op->getOperands(), [&](Value operand) {
                     return padAtLeaves(b, pad, b.viewLike(input, operand), commuting);
                   }));
}

void padOperandsInstead(Block &body) {
  DenseSet<Value> commuting;
  for (Operation &op : body)
    if (isElementwise(&op) && commutesWithPads(op.getResult(0), phaseOf(&op)))
      commuting.insert(op.getResult(0));
  for (auto pad : body.getOps<PadOp>())
    if (commuting.contains(viewedTensor(pad.getInput()))) {
      nn::Builder b(pad);
      pad.replaceAllUsesWith(padAtLeaves(b, pad, pad.getInput(), commuting));
    }
  eraseDeadOps(body);
}

void moveReducedAxesLast(ReduceOp reduce) {
  if (reducesRows(reduce))
    return;
  nn::Builder b(reduce);
  Shape order = rowsLastOrder(reduce);
  Value rows = b.make<ReduceOp>(reduce.getType().clone(permute(shapeOf(reduce), order)),
                                reduce.getKind(), transposeAtLeaves(b, reduce.getInput(), order));
  reduce.replaceAllUsesWith(b.reshape(rows, shapeOf(reduce)));
}

/// Whether its owner can read `operand`, given the operands before it.
bool isReadable(OpOperand &operand) {
  Operation *op = operand.getOwner();
  if (isLibraryCall(op) || isa<OutputOp, StepOp, StackOp, CarryOp, AdvanceOp>(op))
    return isReadableByLibrary(operand);
  if (auto pad = dyn_cast<PadOp>(op))
    return describePad(pad).has_value();
  if (isa<AssignOp>(op))
    return layoutOf(operand.get()) == Layout::contiguous(sizeOf(operand.get()));
  Space space(sizeOf(operand.get()));
  if (isa<ReduceOp>(op))
    space.addEdge(space.size() / sizeOf(op->getResult(0)));
  return llvm::all_of(op->getOperands().take_front(operand.getOperandNumber() + 1),
                      [&](Value read) { return space.refine(layoutOf(read)); });
}

/// Makes `operand` contiguous, for the sake of `reader`.
void copyOperand(OpOperand &operand, Operation *reader) {
  Value view = operand.get();
  nn::Builder b(reader);
  if (isSource(viewedTensor(view).getDefiningOp()) && operand.getOwner() == reader) {
    operand.set(b.unary(UnaryKind::Copy, view));
    return;
  }
  // All readers share the copy, so that the backward pass keeps it instead of the original.
  b.builder.setInsertionPointAfterValue(view);
  for (OpOperand *other : readersOf(view))
    b.phase = std::min(b.phase, phaseOf(other->getOwner()));
  if (b.phase == Phase::WeightGradient)
    b.phase = Phase::InputGradient;
  Value copy = b.unary(UnaryKind::Copy, view);
  view.replaceAllUsesExcept(copy, copy.getDefiningOp());
}

void makeStrided(Value value, Operation *reader) {
  if (hasLayout(value))
    return;
  OpOperand &input = value.getDefiningOp()->getOpOperand(0);
  makeStrided(input.get(), reader);
  if (!hasLayout(value))
    copyOperand(input, reader);
}

/// What leaves a loop is copied from its scratch, where a carry's next value needs a place of its
/// own.
void computeExitsInLoops(Block &body) {
  Loops loops(body);
  for (const auto &[loop, ops] : loops.bodies)
    for (Operation *op : llvm::make_filter_range(ops, llvm::IsaPred<StackOp, AdvanceOp>)) {
      nn::Builder b(op);
      OpOperand &operand = op->getOpOperands().back();
      Value value = operand.get();
      if (!loops.of(value)) {
        Value carry = b.make<CarryOp>(value.getType(), value, Value(), loop);
        operand.set(b.unary(UnaryKind::Copy, carry));
        b.create<AdvanceOp>(value.getType(), carry, operand.get(), loop);
      } else if (isa<AdvanceOp>(op) && entersLoop(viewedTensor(value).getDefiningOp())) {
        operand.set(b.unary(UnaryKind::Copy, value));
      }
    }
}

struct LegalizeViews : impl::LegalizeViewsPassBase<LegalizeViews> {
  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    computeExitsInLoops(body);
    padOperandsInstead(body);
    for (Operation &op : body)
      TypeSwitch<Operation *>(&op)
          .Case<TransposeOp>(transposeOperandsInstead)
          .Case<ReduceOp>(moveReducedAxesLast);
    eraseDeadOps(body);

    for (Operation &op : body) {
      if (isView(&op))
        continue;
      for (OpOperand &operand : op.getOpOperands()) {
        makeStrided(operand.get(), &op);
        if (!isReadable(operand))
          copyOperand(operand, &op);
      }
    }
  }
};

} // namespace

bool hasLegalOperands(Operation *op) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return (!reduce || reducesRows(reduce)) && llvm::all_of(op->getOperands(), hasLayout) &&
         llvm::all_of(op->getOpOperands(), isReadable);
}

} // namespace gpipe
