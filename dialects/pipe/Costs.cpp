// Counts the work in routines, transfers and fragments.

#include "pipe/Pipe.h"

using namespace mlir;

namespace gpipe::pipe {

/// About the instructions in a polynomial approximation of exp, tanh or erf.
static constexpr double kTranscendentalOps = 16;

Work KernelOp::getWork() {
  Work work;
  for (Operation &op : *getBody()) {
    if (op.hasTrait<OpTrait::ConstantLike>())
      continue;
    bool isTranscendental = op.getName().getDialectNamespace() == "math" && op.getNumOperands() < 3;
    work.pointwiseOps += isTranscendental ? kTranscendentalOps : 1;
    if (!isa<LoadOp, StoreOp>(op))
      continue;
    // An axis that is only broadcast moves no more memory.
    Value buffer = op.getOperand(isa<LoadOp>(op) ? 0 : 1);
    int64_t bytes = nn::bytesOf(cast<MemRefType>(buffer.getType()).getElementType());
    for (auto [size, stride] : llvm::zip(getSpace(), accessOf(&op).getStrides()))
      bytes *= stride == 0 ? 1 : size;
    // Nor does a guarded load, where it is outside its buffer.
    auto whole = cast<MemRefType>(buffer.getType());
    bytes = std::min(bytes, whole.getNumElements() * nn::bytesOf(whole.getElementType()));
    if (auto store = dyn_cast<StoreOp>(op); store && store.getSums())
      bytes *= getSumRows();
    work.bytes += static_cast<double>(bytes);
  }
  work.pointwiseOps *= static_cast<double>(nn::product(getSpace()));
  return work;
}

Work LibraryOp::getWork() {
  return {.contractionFlops = static_cast<double>(getFlops()),
          .bytes = static_cast<double>(getBytes())};
}

Work LoopOp::getWork() {
  Work work;
  double steps = getStepCount();
  for (auto launch : getOps<LaunchOp>()) {
    Work own =
        SymbolTable::lookupNearestSymbolFrom<Routine>(*this, launch.getRoutineAttr()).getWork();
    work.contractionFlops += steps * own.contractionFlops;
    work.pointwiseOps += steps * own.pointwiseOps;
    work.bytes += steps * own.bytes;
  }
  return work;
}

int64_t TransferOp::getBytes() {
  int64_t total = 0;
  for (Value tensor : getInputs())
    total += nn::bytesOf(tensor);
  return total;
}

int64_t CollectiveOp::getBytes() {
  if (getPacked())
    return nn::bytesOf(getPacked());
  int64_t total = 0;
  for (Value buffer : getBuffers())
    total += heldBytes(buffer);
  return total;
}

double FragmentOp::getCostUs() {
  double total = 0;
  for (auto launch : getOps<LaunchOp>())
    if (FloatAttr cost = launch.getCostUsAttr())
      total += cost.getValueAsDouble();
  return total;
}

} // namespace gpipe::pipe
