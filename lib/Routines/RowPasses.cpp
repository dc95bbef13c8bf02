#include "Routines/RowPasses.h"

using namespace mlir;

namespace gpipe {

SmallVector<RowPass, 4> planRowPasses(pipe::KernelOp kernel) {
  SmallVector<RowPass, 4> passes;
  // The first pass that can read each value, and the values that change along the row.
  DenseMap<Value, size_t> readyAt;
  DenseSet<Value> varying;
  SmallVector<DenseSet<Operation *>> looped;
  size_t afterReductions = 0;

  for (Operation &op : *kernel.getBody()) {
    size_t pass = 0;
    pipe::AccessAttr access = pipe::accessOf(&op);
    bool varies = access && llvm::any_of(access.getStrides().take_back(kernel.getRowRank()),
                                         [](int64_t stride) { return stride != 0; });
    for (Value operand : op.getOperands()) {
      pass = std::max(pass, readyAt.lookup(operand));
      varies |= varying.contains(operand);
    }
    // A pass loads its elements anew, so what is changed in place waits for the last reduction.
    if (auto store = dyn_cast<pipe::StoreOp>(op);
        store && varies && llvm::any_of(store.getBuffer().getUsers(), llvm::IsaPred<pipe::LoadOp>))
      pass = std::max(pass, afterReductions);
    passes.resize(std::max(passes.size(), pass + 1));
    looped.resize(passes.size());

    bool reduces = isa<pipe::ReduceOp>(op);
    if (reduces)
      afterReductions = std::max(afterReductions, pass + 1);
    if (reduces || (varies && isa<pipe::StoreOp>(op)))
      looped[pass].insert(&op);
    else if (!varies)
      passes[pass].once.push_back(&op);
    for (Value result : op.getResults()) {
      readyAt[result] = pass + reduces;
      if (varies && !reduces)
        varying.insert(result);
    }
  }

  for (auto [pass, needed] : llvm::zip(passes, looped)) {
    for (Operation &op : llvm::reverse(*kernel.getBody())) {
      if (!needed.contains(&op))
        continue;
      pass.each.push_back(&op);
      for (Value operand : op.getOperands())
        if (varying.contains(operand))
          needed.insert(operand.getDefiningOp());
    }
    std::reverse(pass.each.begin(), pass.each.end());
  }
  return passes;
}

bool readsAcrossRows(pipe::KernelOp kernel) {
  int votes = 0;
  for (auto load : kernel.getOps<pipe::LoadOp>()) {
    ArrayRef<int64_t> strides = load.getAccess().getStrides();
    if (strides.back() != 0)
      votes += (strides.drop_back(kernel.getRowRank()).back() == 1) - (strides.back() == 1);
  }
  return votes > 0;
}

} // namespace gpipe
