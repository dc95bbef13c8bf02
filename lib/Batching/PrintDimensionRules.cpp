// Shows each op's dimension rule, and checks it against the op's shapes.

#include "Passes.h"

using namespace mlir;

namespace gpipe {

#define GEN_PASS_DEF_PRINTDIMENSIONRULESPASS
#include "gpipe/Passes.h.inc"

namespace {

bool coversShapes(const nn::DimensionRule &rule, ArrayRef<nn::DimensionRule::Tensor> tensors,
                  ValueRange values) {
  for (auto [tensor, value] : llvm::zip_equal(tensors, values))
    for (auto [axis, size] : llvm::zip_equal(tensor, nn::shapeOf(value)))
      if (nn::product(llvm::map_to_vector(axis, [&](int x) { return rule.factors[x].size; })) !=
          size)
        return false;
  return true;
}

struct PrintDimensionRules : impl::PrintDimensionRulesPassBase<PrintDimensionRules> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    getOperation().walk([&](nn::HasDimensionRule op) {
      nn::DimensionRule rule = op.getDimensionRule();
      llvm::errs() << op->getName() << ' ' << rule << '\n';
      if (!coversShapes(rule, rule.operands, op->getOperands()) ||
          !coversShapes(rule, rule.results, op->getResults())) {
        op.emitOpError("has a dimension rule whose factors do not multiply to its shapes");
        signalPassFailure();
      }
    });
  }
};

} // namespace
} // namespace gpipe
