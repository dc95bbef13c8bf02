#include "Passes.h"
#include "pipe/Pipe.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_RELAXARITHMETICPASS
#include "gpipe/Passes.h.inc"

namespace {

bool holds16Bits(Value buffer) {
  Type element = cast<MemRefType>(buffer.getType()).getElementType();
  return element.isBF16() || element.isF16();
}

/// Whether each float that it keeps of every point is rounded to 16 bits. An update never is, so
/// its bits stay the same however the plan divides it.
bool roundsItsResults(pipe::KernelOp kernel) {
  return llvm::any_of(kernel.getBody()->getArguments(), holds16Bits) &&
         llvm::all_of(kernel.getOps<pipe::StoreOp>(), [&](pipe::StoreOp store) {
           return holds16Bits(store.getBuffer()) || !store.getValue().getType().isF32() ||
                  store.getSums() ||
                  store.getBuffer().getType().getNumElements() < nn::product(kernel.getSpace());
         });
}

/// What leads to a comparison or a rounding, where the last bit can decide.
DenseSet<Operation *> findExactOps(pipe::KernelOp kernel) {
  DenseSet<Operation *> exact;
  for (Operation &op : llvm::reverse(*kernel.getBody()))
    if (exact.contains(&op) || isa<arith::CmpFOp, arith::FPToSIOp, arith::RemFOp, math::FloorOp,
                                   math::CeilOp, math::RoundEvenOp>(op))
      for (Value operand : op.getOperands())
        exact.insert(operand.getDefiningOp());
  return exact;
}

void replace(Operation *op, Value value) {
  op->getResult(0).replaceAllUsesWith(value);
  op->erase();
}

void relaxDivision(arith::DivFOp quotient) {
  ImplicitLocOpBuilder b(quotient.getLoc(), quotient);
  APFloat divisor(0.0F);
  if (matchPattern(quotient.getLhs(), m_OneFloat())) {
    quotient.setFastmath(arith::FastMathFlags::afn);
  } else if (matchPattern(quotient.getRhs(), m_ConstantFloat(&divisor))) {
    if (float factor = 1 / divisor.convertToFloat(); std::isnormal(factor))
      replace(quotient, b.create<arith::MulFOp>(quotient.getLhs(), b.create<arith::ConstantOp>(
                                                                       b.getF32FloatAttr(factor))));
  }
}

/// `sum` adds or subtracts.
void contract(Operation *sum) {
  for (OpOperand &operand : sum->getOpOperands()) {
    auto product = operand.get().getDefiningOp<arith::MulFOp>();
    if (!product || !product->hasOneUse())
      continue;
    ImplicitLocOpBuilder b(sum->getLoc(), sum);
    Value factor = product.getLhs(), other = sum->getOperand(1 - operand.getOperandNumber());
    if (Value &subtracted = operand.getOperandNumber() == 0 ? other : factor;
        isa<arith::SubFOp>(sum))
      subtracted = b.create<arith::NegFOp>(subtracted);
    replace(sum, b.create<math::FmaOp>(factor, product.getRhs(), other));
    return product.erase();
  }
}

struct RelaxArithmetic : impl::RelaxArithmeticPassBase<RelaxArithmetic> {
  void runOnOperation() override {
    pipe::KernelOp kernel = getOperation();
    if (!roundsItsResults(kernel))
      return;
    DenseSet<Operation *> exact = findExactOps(kernel);
    auto others = llvm::filter_to_vector(llvm::make_pointer_range(*kernel.getBody()),
                                         [&](Operation *op) { return !exact.contains(op); });
    for (Operation *op : others)
      if (auto quotient = dyn_cast<arith::DivFOp>(op))
        relaxDivision(quotient);
      else if (isa<arith::AddFOp, arith::SubFOp>(op))
        contract(op);
  }
};

} // namespace
} // namespace gpipe
