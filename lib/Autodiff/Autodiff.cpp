// Reverse-mode differentiation. The rules are the ops' own, in the `Differentiable` interface.

#include "Autodiff/Autodiff.h"

#include "Autodiff/LoopGradients.h"
#include "Passes.h"
#include "nn/Builder.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_AUTODIFFPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

ValueRange differentiableOperands(Operation *op) {
  if (auto custom = dyn_cast<CustomGradientOp>(op))
    return custom.getInputs();
  return op->getOperands().drop_front(isa<DetachOp>(op) ? 1 : 0);
}

class BackwardBuilder {
public:
  BackwardBuilder(ModelOp model, bool scalesLoss)
      : b(model.getBody(), model.getLoc()), loops(*model.getBody()) {
    for (Operation &op : *model.getBody()) {
      if (phaseOf(&op) != Phase::Forward)
        continue;
      if (!isSource(&op) && !isView(&op))
        setOrigin(&op, std::ssize(forward));
      forward.push_back(&op);
      classify(&op);
    }
    // What a carry is given decides what it is.
    for (size_t known = 0;
         !loops.forward.bodies.empty() && known != trainable.size() + activations.size();) {
      known = trainable.size() + activations.size();
      llvm::for_each(forward, [&](Operation *op) { classify(op); });
    }
    if (scalesLoss)
      lossScale = hyperparameter(names::kLossScale);
  }

  /// Differentiates `loss`, one micro-batch's share of the step's sum.
  LogicalResult differentiate(Value loss) {
    contribute(loss, lossScale ? b.broadcast(lossScale, shapeOf(loss)) : b.fullLike(loss, 1));
    return walkBack();
  }

  /// Likewise a loss that the caller computes from the outputs.
  LogicalResult differentiateOutputs() {
    b.phase = Phase::InputGradient;
    for (Operation *op : forward)
      if (auto output = dyn_cast<OutputOp>(op); output && trainable.contains(output.getValue())) {
        b.origin = originOf(viewedTensor(output.getValue()).getDefiningOp());
        Value given = b.create<InputOp>(output.getValue().getType(), InputSource::Data,
                                        gradientName(output.getName()), output.getBatchAxisAttr(),
                                        IntegerAttr());
        // The copy makes it a value of the backward pass, which no pass moves before the pause.
        contribute(output.getValue(), b.create<UnaryOp>(UnaryKind::Copy, given));
      }
    return walkBack();
  }

  LogicalResult walkBack() {
    for (int64_t origin = std::ssize(forward) - 1; origin >= 0; --origin) {
      b.origin = origin;
      b.location = forward[origin]->getLoc();
      if (failed(visit(forward[origin])))
        return failure();
    }
    return success();
  }

  void finishLoops() { loops.restoreForwardValues(); }

  bool reachesAnyWeight() const { return !accumulators.empty(); }

  /// Sums each weight's accumulators, divides by `count`, the loss's denominator, and clips.
  void descend(Value count) {
    b.phase = Phase::Update;
    b.origin.reset();
    b.location = b.builder.getUnknownLoc();
    // With nothing to average over, the accumulators are zero, and so is the gradient.
    Value isEmpty = b.compare(Predicate::Eq, count, 0);
    Value scale = b.div(1, b.select(isEmpty, b.fullLike(count, 1), count));
    if (lossScale)
      scale = b.div(scale, lossScale);
    scale = b.mul(scale, clipping(scale));
    for (auto &[weight, sums] : accumulators)
      b.create<DescendOp>(weight, b.mul(total(sums), scale));
  }

  /// The caller adds up each weight's accumulators.
  void handOverGradients() {
    b.phase = Phase::Update;
    b.origin.reset();
    for (auto &[weight, sums] : accumulators)
      for (Value sum : sums)
        b.create<OutputOp>(std::string(names::kWeightGradientOf) +
                               weight.getDefiningOp<WeightOp>().getName().str(),
                           sum, IntegerAttr());
  }

private:
  static std::string gradientName(StringRef tensor) {
    return std::string(names::kGradientOf) + tensor.str();
  }

  Value hyperparameter(StringRef name) {
    return b.make<InputOp>(RankedTensorType::get({}, b.builder.getF32Type()),
                           InputSource::Hyperparameter, name, IntegerAttr(), IntegerAttr());
  }

  /// PyTorch's `clip_grad_norm_`. The runtime measures the norm of the accumulators, before
  /// `scale`. If it does not clip, it gives values that make this exactly 1.
  Value clipping(Value scale) {
    Value norm = b.mul(hyperparameter(names::kAccumulatorNorm), scale);
    Value padded = b.add(norm, b.fullLike(norm, 1e-6));
    Value ratio = b.div(hyperparameter(names::kClipNorm), padded);
    return b.binary(BinaryKind::Min, ratio, b.fullLike(ratio, 1));
  }

  void classify(Operation *op) {
    auto readsFrom = [&](const DenseSet<Value> &values) {
      return llvm::any_of(op->getOperands(), [&](Value x) { return values.contains(x); });
    };
    auto weight = dyn_cast<WeightOp>(op);
    bool learns =
        (weight && weight.getRole() == WeightRole::Trained) || kNeedsGradient.isOn(op) ||
        llvm::any_of(differentiableOperands(op), [&](Value x) { return trainable.contains(x); });
    bool followsData = isa<InputOp, LoopEdge>(op) || readsFrom(activations);
    for (Value result : op->getResults()) {
      if (learns && isFloat(result))
        trainable.insert(result);
      if (followsData)
        activations.insert(result);
    }
    if (auto advance = dyn_cast<AdvanceOp>(op))
      for (DenseSet<Value> *values : {&trainable, &activations})
        if (values->contains(advance))
          values->insert(carryOf(advance));
  }

  Phase phaseOfGradient(Value value) const {
    return activations.contains(value) ? Phase::InputGradient : Phase::WeightGradient;
  }

  void contribute(Value value, Value gradient) {
    if (!gradient || !trainable.contains(value))
      return;
    if (inLoop && !loops.forward.of(value))
      gradient = loops.sumOverSteps(b, gradient, inLoop);
    auto weight = value.getDefiningOp<WeightOp>();
    if (!weight)
      return contributions[value].push_back(gradient);
    auto use = GradientOfAttr::get(value.getContext(), weight.getNameAttr(),
                                   std::ssize(accumulators[value]));
    Value sum = b.make<AccumulateOp>(gradient.getType(), gradient, use);
    if (HoldingAttr holding = kHolding.of(weight))
      kHolding.set(sum.getDefiningOp(), holding);
    accumulators[value].push_back(sum);
  }

  Value total(ArrayRef<Value> terms) {
    Value sum = terms.front();
    for (Value term : terms.drop_front())
      sum = b.add(sum, term);
    return sum;
  }

  /// Nothing later decides this gradient, so the pass over the logits can compute it too.
  Value differentiateAtOnce(CrossEntropyOp loss, Value gradient) {
    nn::Builder early(loss);
    early.builder.setInsertionPointAfter(loss);
    Value seed = early.builder.clone(*viewedTensor(gradient).getDefiningOp())->getResult(0);
    return loss.buildGradient(early, 0, early.viewLike(gradient, seed));
  }

  /// Repeats the op's formulas in the backward pass, on the real gradients.
  void applyFormulas(CustomGradientOp op) {
    bool needsTrueScale = lossScale && !op.isLinear();
    b.phase = phaseOfGradient(op->getResult(0));
    IRMapping values;
    for (auto [seed, result] : llvm::zip_equal(op.getSeeds(), op.getResults())) {
      Value gradient =
          contributions.contains(result) ? total(contributions[result]) : b.fullLike(result, 0);
      values.map(seed, needsTrueScale ? b.div(gradient, lossScale) : gradient);
    }
    for (Operation *formula : op.getFormulas())
      b.tag(b.builder.clone(*formula, values));
    for (auto [input, formula] : llvm::zip_equal(op.getInputs(), op.getGradients())) {
      Value gradient = values.lookupOrDefault(formula);
      // A value of the forward pass becomes one of the backward pass.
      if (gradient == formula)
        gradient = b.unary(UnaryKind::Copy, gradient);
      contribute(input, needsTrueScale ? b.mul(gradient, lossScale) : gradient);
    }
  }

  /// Whether the loss depends on anything that leaves the loop.
  bool hasGradient(LoopAttr loop) const {
    return llvm::any_of(loops.forward.bodies.find(loop)->second, [&](Operation *op) {
      return leavesLoop(op) && contributions.contains(op->getResult(0));
    });
  }

  /// Each edge of a loop becomes the opposite edge of the loop that goes back.
  void visitEdge(LoopEdge edge) {
    Value result = edge->getResult(0), input = edge->getOperand(0);
    auto advance = dyn_cast<AdvanceOp>(*edge);
    bool isDue = advance ? trainable.contains(result) && hasGradient(edge.getLoop())
                         : contributions.contains(result) || carries.contains(result);
    if (!isDue)
      return;
    b.phase = Phase::InputGradient;
    LoopAttr back = loops.reverseOf(edge.getLoop());
    Value gradient =
        contributions.contains(result) ? total(contributions[result]) : b.fullLike(result, 0);
    if (advance) {
      Value carry = carries[carryOf(advance)] =
          b.make<CarryOp>(result.getType(), gradient, Value(), back);
      contribute(advance.getNext(), carry);
    } else if (isa<CarryOp>(edge)) {
      contribute(input, b.create<AdvanceOp>(result.getType(), carries.at(result), gradient, back));
    } else if (isa<StackOp>(edge)) {
      contribute(input, b.make<StepOp>(input.getType(), gradient, back));
    } else {
      contribute(input, b.make<StackOp>(input.getType(), gradient, back));
    }
  }

  LogicalResult visit(Operation *op) {
    inLoop = entersLoop(op) ? nullptr : loops.forward.of(op);
    if (auto edge = dyn_cast<LoopEdge>(op); edge && !isa<TotalOp>(op)) {
      visitEdge(edge);
      return success();
    }
    auto needsGradient = [&](Value result) { return contributions.contains(result); };
    if (llvm::none_of(op->getResults(), needsGradient))
      return success();
    if (auto input = dyn_cast<InputOp>(op)) {
      b.phase = Phase::InputGradient;
      b.create<OutputOp>(gradientName(input.getName()), total(contributions[input]),
                         input.getBatchAxisAttr());
      return success();
    }
    if (auto custom = dyn_cast<CustomGradientOp>(op)) {
      applyFormulas(custom);
      return success();
    }
    auto rule = dyn_cast<Differentiable>(op);
    if (!rule || llvm::any_of(op->getResults().drop_front(), needsGradient))
      return op->emitOpError("has no gradient rule, and the loss depends on it");
    b.phase = phaseOfGradient(op->getResult(0));
    Value gradient = total(contributions[op->getResult(0)]);
    if (isa<CrossEntropyOp>(op) && isSource(viewedTensor(gradient).getDefiningOp())) {
      contribute(op->getOperand(0), differentiateAtOnce(cast<CrossEntropyOp>(op), gradient));
      return success();
    }
    // Later operands first: those are usually weights, whose gradients then free `gradient` early.
    for (OpOperand &operand : llvm::reverse(op->getOpOperands())) {
      if (!trainable.contains(operand.get()))
        continue;
      b.phase = phaseOfGradient(operand.get());
      contribute(operand.get(), rule.buildGradient(b, operand.getOperandNumber(), gradient));
    }
    return success();
  }

  nn::Builder b;
  LoopGradients loops;
  /// The loop of the op that is being differentiated, unless its operand is outside.
  LoopAttr inLoop;
  /// For each carry, that of its gradient.
  DenseMap<Value, Value> carries;
  Value lossScale;
  SmallVector<Operation *> forward;
  /// Floats that depend on a trained weight, and values that depend on the data.
  DenseSet<Value> trainable, activations;
  DenseMap<Value, SmallVector<Value, 2>> contributions;
  llvm::MapVector<Value, SmallVector<Value, 1>> accumulators;
};

AccumulateOp findSum(ModelOp model, StringRef name) {
  OutputOp output = findOutput(model, name);
  return output ? output.getValue().getDefiningOp<AccumulateOp>() : nullptr;
}

void freezeUnchangedWeights(ModelOp model) {
  DenseSet<Attribute> changed;
  for (auto weight : model.getOps<WeightOp>())
    if (llvm::any_of(weight->getUses(), [](OpOperand &use) {
          return isa<DescendOp, AssignOp>(use.getOwner()) &&
                 2 * use.getOperandNumber() < use.getOwner()->getNumOperands();
        }))
      changed.insert(weight.getNameAttr());
  for (auto weight : model.getOps<WeightOp>())
    if (weight.getRole() == WeightRole::Trained && !changed.contains(weight.getNameAttr()))
      weight.setRole(WeightRole::Frozen);
}

LogicalResult addBackwardPassForCaller(ModelOp model) {
  BackwardBuilder backward(model, /*scalesLoss=*/false);
  if (failed(backward.differentiateOutputs()))
    return failure();
  backward.handOverGradients();
  backward.finishLoops();
  eraseGradientRules(*model.getBody());
  return success();
}

LogicalResult addBackwardPass(ModelOp model, bool forCaller, bool scalesLoss) {
  // All gradients of what leaves a loop must be known when the walk back reaches it.
  gatherLoops(*model.getBody());
  if (forCaller)
    return addBackwardPassForCaller(model);
  AccumulateOp sum = findSum(model, names::kLossSum), count = findSum(model, names::kLossCount);
  if (!sum || !count)
    return model.emitOpError("has no loss; run --nn-attach-loss first");
  BackwardBuilder backward(model, scalesLoss);
  if (failed(backward.differentiate(sum.getInput())))
    return failure();
  if (!backward.reachesAnyWeight())
    return emitError(model.getLoc(), "there is nothing to train: the loss depends on no tensor "
                                     "that is not frozen; name some with --unfreeze");
  backward.descend(count);
  backward.finishLoops();
  eraseGradientRules(*model.getBody());
  freezeUnchangedWeights(model);
  return success();
}

struct Autodiff : impl::AutodiffPassBase<Autodiff> {
  using Base::Base;

  void runOnOperation() override {
    ModelOp model = getOperation();
    if (model.getSymName() == StringRef(names::kTrain) &&
        failed(addBackwardPass(model, kCallersLoss.isOn(model->getParentOp()), scaleLoss)))
      signalPassFailure();
  }
};

} // namespace

FailureOr<DenseSet<StringAttr>> findWeightsWithGradients(ModelOp model) {
  OwningOpRef<ModelOp> copy = model.clone();
  if (failed(addBackwardPass(*copy, kCallersLoss.isOn(model->getParentOp()), /*scalesLoss=*/false)))
    return failure();
  DenseSet<StringAttr> names;
  for (auto sum : copy->getOps<AccumulateOp>())
    if (GradientOfAttr use = sum.getGradientOfAttr())
      names.insert(use.getWeight());
  return names;
}

} // namespace gpipe
