#include "WideReaders.h"

#include "nn/Collectives.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

bool scattersGradient(Operation *op) {
  auto collective = dyn_cast<CollectiveOp>(op);
  return collective && holdsCopies(collective.getCall().getGroup()) &&
         collective.getCall().getKind() == CollectiveKind::ReduceScatter;
}

bool isReadWide(Value tensor, bool narrowsGradients) {
  return llvm::any_of(readersOf(tensor), [&](OpOperand *reader) {
    Operation *op = reader->getOwner();
    bool passesOn = isa<CollectiveOp>(op) ||
                    (isa<PadOp>(op) && llvm::any_of(readersOf(op->getResult(0)), [](OpOperand *x) {
                       return isa<CollectiveOp>(x->getOwner());
                     }));
    if (passesOn)
      return !(narrowsGradients && scattersGradient(op)) &&
             isReadWide(op->getResult(0), narrowsGradients);
    return isa<AccumulateOp, TotalOp, AdvanceOp, OutputOp, SampleOp>(op);
  });
}

} // namespace gpipe
