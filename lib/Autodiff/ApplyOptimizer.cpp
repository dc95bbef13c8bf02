// The optimizers' formulas, as PyTorch has them. The runtime supplies the hyperparameters.

#include "gpipe/Passes.h"
#include "nn/Builder.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_APPLYOPTIMIZERPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

class Update {
public:
  explicit Update(DescendOp descend)
      : b(descend), weight(descend.getWeight().getDefiningOp<WeightOp>()),
        gradient(descend.getGradient()) {}

  void sgd() {
    assign({weight}, {b.sub(weight, b.mul(gradient, hyperparameter("learning_rate")))});
  }

  void adam(bool decays) {
    Value rate = hyperparameter("learning_rate"), start = weight;
    Value mean = state("exp_avg"), meanSquare = state("exp_avg_sq");
    Value newMean = movingAverage(mean, gradient, "beta1");
    Value newMeanSquare = movingAverage(meanSquare, b.mul(gradient, gradient), "beta2");
    Value deviation = b.unary(UnaryKind::Sqrt, newMeanSquare);
    deviation =
        b.mul(deviation, b.div(1, b.unary(UnaryKind::Sqrt, hyperparameter("bias_correction2"))));
    Value direction = b.div(newMean, b.add(deviation, hyperparameter("epsilon")));
    Value step = b.mul(direction, b.div(rate, hyperparameter("bias_correction1")));
    if (decays)
      start = b.mul(start, b.sub(1, b.mul(rate, hyperparameter("weight_decay"))));
    assign({weight, mean, meanSquare}, {b.sub(start, step), newMean, newMeanSquare});
  }

private:
  Value hyperparameter(StringRef name) {
    return b.make<InputOp>(RankedTensorType::get({}, elementOf(weight)),
                           InputSource::Hyperparameter, name, IntegerAttr(), IntegerAttr());
  }

  /// Checkpoints store the state under this name.
  Value state(StringRef name) {
    return b.make<WeightOp>(weight.getType(), WeightRole::OptimizerState,
                            (name + "/" + weight.getName()).str(), weight.getPermutationAttr());
  }

  Value movingAverage(Value average, Value sample, StringRef beta) {
    Value decay = hyperparameter(beta);
    Value kept = b.mul(average, decay);
    return b.add(kept, b.mul(sample, b.sub(1, decay)));
  }

  void assign(ValueRange weights, ValueRange values) { b.create<AssignOp>(weights, values); }

  nn::Builder b;
  WeightOp weight;
  Value gradient;
};

struct ApplyOptimizer : impl::ApplyOptimizerPassBase<ApplyOptimizer> {
  using Base::Base;

  void runOnOperation() override {
    if (!llvm::is_contained({"sgd", "adam", "adamw"}, optimizer.getValue())) {
      emitError(getOperation().getLoc()) << "unknown optimizer '" << optimizer << "'";
      return signalPassFailure();
    }
    for (auto descend : llvm::make_early_inc_range(getOperation().getOps<DescendOp>())) {
      if (optimizer == "sgd")
        Update(descend).sgd();
      else
        Update(descend).adam(/*decays=*/optimizer == "adamw");
      descend.erase();
    }
  }
};

} // namespace
} // namespace gpipe
