#include "Passes.h"
#include "nn/Builder.h"
#include "nn/Numbers.h"

namespace gpipe {
#define GEN_PASS_DEF_RECOGNIZEPASS
#include "gpipe/Passes.h.inc"

namespace {

bool testsForNan(mlir::Value condition, mlir::Value tensor) {
  auto compare = condition.getDefiningOp<nn::CompareOp>();
  return compare && compare.getPredicate() == nn::Predicate::Ne && compare.getLhs() == tensor &&
         compare.getRhs() == tensor;
}

struct Recognize : impl::RecognizePassBase<Recognize> {
  void runOnOperation() override {
    for (auto select : getOperation().getOps<nn::SelectOp>()) {
      auto softmax = select.getOnFalse().getDefiningOp<nn::SoftmaxOp>();
      if (!softmax || !testsForNan(select.getCondition(), softmax) ||
          nn::uniformValue(select.getOnTrue()) != 0)
        continue;
      nn::Builder b(select);
      b.location = b.builder.getFusedLoc(
          {softmax.getLoc(), select.getCondition().getLoc(), select.getLoc()});
      select.replaceAllUsesWith(b.make<nn::SoftmaxOp>(softmax.getInput(), /*safe=*/true));
    }
    nn::eraseDeadOps(*getOperation().getBody());
  }
};

} // namespace
} // namespace gpipe
