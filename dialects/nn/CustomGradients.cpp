// What a custom gradient's formulas are, and whether they are linear.

#include "nn/NN.h"
#include "nn/Numbers.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe::nn {

SmallVector<Operation *> CustomGradientOp::getFormulas() {
  SetVector<Operation *> found;
  auto addUsers = [&](Value value) {
    for (Operation *user : value.getUsers())
      if (!isa<CustomGradientOp>(user))
        found.insert(user);
  };
  llvm::for_each(getSeeds(), addUsers);
  for (size_t next = 0; next < found.size(); ++next)
    llvm::for_each(found[next]->getResults(), addUsers);
  SmallVector<Operation *> formulas = found.takeVector();
  llvm::sort(formulas, [](Operation *x, Operation *y) { return x->isBeforeInBlock(y); });
  return formulas;
}

/// `linear` holds the values that are linear in the seeds.
static bool keepsLinearity(Operation *op, const DenseSet<Value> &linear) {
  auto isLinear = [&](Value x) { return linear.contains(x); };
  auto vanishes = [&](Value x) { return isLinear(x) || uniformValue(x) == 0; };
  bool hasOneFactor = llvm::count_if(op->getOperands(), isLinear) == 1;
  return TypeSwitch<Operation *, bool>(op)
      .Case(
          [](UnaryOp x) { return x.getKind() == UnaryKind::Neg || x.getKind() == UnaryKind::Copy; })
      .Case([&](BinaryOp x) {
        if (x.getKind() == BinaryKind::Add || x.getKind() == BinaryKind::Sub)
          return llvm::all_of(op->getOperands(), vanishes);
        return x.getKind() == BinaryKind::Mul
                   ? hasOneFactor
                   : x.getKind() == BinaryKind::Div && !isLinear(x.getRhs());
      })
      .Case([&](SelectOp x) { return vanishes(x.getOnTrue()) && vanishes(x.getOnFalse()); })
      .Case([&](ConcatOp x) { return llvm::all_of(x.getInputs(), vanishes); })
      .Case<ReduceOp, PoolOp>([](auto x) { return x.getKind() == Reduction::Sum; })
      .Default([&](Operation *) {
        return isView(op) || isa<PadOp, GatherOp, ScatterAddOp, DetachOp>(op) ||
               (isContraction(op) && hasOneFactor);
      });
}

bool CustomGradientOp::isLinear() {
  DenseSet<Value> linear(llvm::from_range, getSeeds());
  for (Operation *op : getFormulas()) {
    if (!keepsLinearity(op, linear))
      return false;
    linear.insert(op->getResult(0));
  }
  return llvm::all_of(getGradients(),
                      [&](Value x) { return linear.contains(x) || uniformValue(x) == 0; });
}

} // namespace gpipe::nn
