// Tags ops with the type that their results are stored in, and adds copies where a library needs
// another. No op changes its arithmetic, which is always in 32 bits.

#include "Passes.h"
#include "WideReaders.h"
#include "nn/Builder.h"
#include "nn/Collectives.h"

using namespace mlir;

namespace gpipe {

#define GEN_PASS_DEF_PRECISIONPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// A forward GEMM with nothing to sum gains no speed, and is how rotary embeddings turn
/// positions into angles, which need all their bits.
bool gainsFromRounding(Operation *op) {
  bool isOuterProduct = isa<MatmulOp, LinearOp>(op) && shapeOf(op->getOperand(0)).back() == 1;
  // Attention to one key only moves its value.
  if (auto cached = dyn_cast<CachedAttentionOp>(op);
      cached && cached.getScores().getBehind() + cached.getScores().getAhead() == 0)
    return false;
  return isContraction(op) && isFloat(op->getResult(0)) &&
         !(isOuterProduct && phaseOf(op) == Phase::Forward);
}

/// These turn a small error in their input into a large one, or leave the range of float16.
bool magnifies(Operation *op) {
  auto unary = dyn_cast<UnaryOp>(op);
  auto binary = dyn_cast<BinaryOp>(op);
  return (unary && unary.getKind() == UnaryKind::Exp) ||
         (binary && binary.getKind() == BinaryKind::Pow);
}

/// The scales or zero points of a quantised matrix, which keep the type that they are stored in.
bool isEncoding(OpOperand &operand) {
  return isa<QuantizedMatmulOp>(operand.getOwner()) && operand.getOperandNumber() > 0;
}

bool isMaskOrStatistics(OpOperand &operand) {
  constexpr unsigned kHeads = 3;
  if (auto gradient = dyn_cast<AttentionGradOp>(operand.getOwner());
      gradient &&
      (&operand == &gradient.getOutputMutable() || &operand == &gradient.getGradientMutable()))
    return false;
  return isa<AttentionOp, AttentionGradOp, CachedAttentionOp>(operand.getOwner()) &&
         operand.getOperandNumber() >= kHeads;
}

bool sendsToExperts(Operation *op) {
  auto step = dyn_cast<StepOp>(op);
  return step && step.getLoop().getExperts() > 0;
}

/// Whether all its readers would round it, so that it can travel rounded.
bool isOnlyReadRounded(Value tensor) {
  return llvm::all_of(readersOf(tensor), [](OpOperand *reader) {
    Operation *op = reader->getOwner();
    if (isa<CollectiveOp>(op) || sendsToExperts(op))
      return isOnlyReadRounded(op->getResult(0));
    return gainsFromRounding(op) && !isMaskOrStatistics(*reader) && !isEncoding(*reader) &&
           !(isa<LinearOp>(op) && reader->getOperandNumber() == 2);
  });
}

/// A gather of a weight stands for that weight.
CollectiveOp gatherOfWeight(Value tensor) {
  CollectiveOp gather = collectiveBehind(tensor, CollectiveKind::AllGather);
  return gather && viewedTensor(gather.getInput()).getDefiningOp<WeightOp>() ? gather : nullptr;
}

void roundScatteredGradients(Block &body) {
  Type bf16 = BFloat16Type::get(body.getParentOp()->getContext());
  for (auto scatter : body.getOps<CollectiveOp>()) {
    if (!scattersGradient(scatter))
      continue;
    setStorage(scatter, bf16);
    if (storageOf(scatter.getInput()) == bf16)
      continue;
    Value copy = nn::Builder(scatter).unary(UnaryKind::Copy, scatter.getInput());
    setStorage(copy.getDefiningOp(), bf16);
    scatter.getInputMutable().set(copy);
  }
}

class Rounder {
public:
  Rounder(Block &body, Type narrow, bool narrowsGradients)
      : body(body), narrow(narrow), wide(Float32Type::get(narrow.getContext())),
        narrowsGradients(narrowsGradients) {}

  void run() {
    auto ops = llvm::to_vector(llvm::make_pointer_range(body));
    for (Operation *op : ops) {
      if (auto weight = dyn_cast<WeightOp>(op); weight && weight.getRoundable())
        keepOnlyRounded(weight);
      else if (isLibraryCall(op) || isa<OutputOp, StepOp, StackOp, CarryOp, AdvanceOp>(op))
        visitLibraryCall(op);
      else if ((isElementwise(op) || isa<PadOp>(op)) && staysNarrow(op))
        setStorage(op, narrow);
    }
    for (Operation *op : ops) {
      if (auto assign = dyn_cast<AssignOp>(op))
        assignRoundedToo(assign);
      else if ((isa<ReduceOp>(op) && phaseOf(op) == Phase::WeightGradient) ||
               (isa<PartialSumsOp>(op) && phaseOf(op) == Phase::InputGradient))
        readCopyIfAny(op->getOpOperand(0));
    }
    eraseDeadOps(body);
  }

private:
  /// What is looked up in it is widened again, since it starts a residual stream.
  void keepOnlyRounded(WeightOp weight) const {
    weight.setRole(WeightRole::Rounded);
    weight.setRoundable(false);
    setStorage(weight, narrow);
    widenLookupsIn(weight);
  }

  static void widenLookupsIn(Value table) {
    for (OpOperand *reader : readersOf(table))
      if (auto gather = dyn_cast<CollectiveOp>(reader->getOwner())) {
        widenLookupsIn(gather);
      } else if (auto lookup = dyn_cast<GatherOp>(reader->getOwner())) {
        nn::Builder b(lookup);
        b.builder.setInsertionPointAfter(lookup);
        auto widened = b.create<UnaryOp>(UnaryKind::Copy, lookup);
        lookup.getResult().replaceAllUsesExcept(widened, widened);
      }
  }

  bool staysNarrow(Operation *op) const {
    Value result = op->getResult(0);
    if (!isFloat(result) || magnifies(op) || phaseOf(op) == Phase::Update ||
        isReadWide(result, narrowsGradients))
      return false;
    bool readsNarrow = false;
    for (Value operand : op->getOperands()) {
      Value input = viewedTensor(operand);
      bool isLarge = sizeOf(input) >= sizeOf(operand) && !input.getDefiningOp<ConstantOp>();
      if (storageOf(input) == wide && isLarge)
        return false;
      readsNarrow |= storageOf(input) == narrow;
    }
    return readsNarrow;
  }

  Type storageOfCollective(CollectiveOp op) const {
    if (!isFloat(op))
      return elementOf(op);
    if (scattersGradient(op))
      return narrowsGradients ? narrow : wide;
    return isOnlyReadRounded(op) ? narrow : storageOf(op.getInput());
  }

  void visitLibraryCall(Operation *op) {
    if (isa<ScatterAddOp>(op))
      return;
    Type inputs = gainsFromRounding(op) ? narrow : wide;
    if (isa<PoolOp, PoolGradOp, GatherOp, StepOp, StackOp>(op))
      inputs = storageOf(op->getOperand(0));
    if (isa<GatherOp>(op) && isFloat(op->getResult(0)) && isOnlyReadRounded(op->getResult(0)) &&
        llvm::all_of(readersOf(op->getResult(0)),
                     [](OpOperand *x) { return sendsToExperts(x->getOwner()); }))
      inputs = narrow;
    if (auto collective = dyn_cast<CollectiveOp>(op))
      inputs = storageOfCollective(collective);
    bool isWide =
        isa<RoutedOuterOp>(op) || (isa<MatmulOp, LinearOp, QuantizedMatmulOp, RoutedMatmulOp>(op) &&
                                   isReadWide(op->getResult(0), narrowsGradients));
    Type results = isWide ? wide : inputs;
    if (!isa<OutputOp>(op) && isa<FloatType>(results) && isFloat(op->getResult(0)))
      setStorage(op, results);

    for (OpOperand &operand : op->getOpOperands()) {
      bool isBias = isa<LinearOp>(op) && operand.getOperandNumber() == 2;
      if (isFloat(operand.get()) && !isEncoding(operand))
        convert(operand, isMaskOrStatistics(operand) ? wide : (isBias ? results : inputs));
    }
  }

  void convert(OpOperand &operand, Type storage) {
    Value tensor = viewedTensor(operand.get());
    if (storageOf(tensor) == storage)
      return;
    Value &copy = copies[tensor];
    if (!copy)
      copy = makeCopy(tensor, storage, operand.getOwner());
    operand.set(nn::Builder(operand.getOwner()).viewLike(operand.get(), copy));
  }

  /// Beside the op that computes `tensor`, so that one kernel writes both, or just the copy.
  Value makeCopy(Value tensor, Type storage, Operation *reader) {
    Operation *producer = tensor.getDefiningOp();
    nn::Builder b(isSource(producer) ? reader : producer);
    b.builder.setInsertionPointAfter(producer);
    if (isSource(producer) && phaseOf(producer) != Phase::InputGradient)
      b.phase = Phase::Forward;
    if (CollectiveOp gather = storage == narrow ? gatherOfWeight(tensor) : nullptr) {
      Operation *second = b.builder.clone(*gather);
      setStorage(second, storage);
      convert(second->getOpOperand(0), storage);
      return second->getResult(0);
    }
    auto weight = dyn_cast<WeightOp>(producer);
    Value copy = weight && weight.getRole() != WeightRole::Rounded
                     ? b.make<WeightOp>(weight.getType(), WeightRole::Rounded, weight.getName(),
                                        weight.getPermutationAttr())
                     : b.unary(UnaryKind::Copy, tensor);
    setStorage(copy.getDefiningOp(), storage);
    if (copy.getDefiningOp<WeightOp>()) {
      kHolding.copy(producer, copy.getDefiningOp());
      kParts.copy(producer, copy.getDefiningOp());
    }
    return copy;
  }

  /// A bias's gradient sums what the GEMMs beside it read, so no wide copy is stored for it.
  void readCopyIfAny(OpOperand &operand) {
    Value copy = copies.lookup(viewedTensor(operand.get()));
    if (copy && storageOf(copy) == narrow)
      convert(operand, narrow);
  }

  void assignRoundedToo(AssignOp assign) {
    SmallVector<Value> weights(assign.getWeights()), values(assign.getValues());
    for (auto [weight, value] : llvm::zip(assign.getWeights(), assign.getValues()))
      if (Value rounded = copies.lookup(weight)) {
        weights.push_back(rounded);
        values.push_back(value);
      }
    weights.append(values);
    assign->setOperands(weights);
  }

  Block &body;
  Type narrow, wide;
  bool narrowsGradients;
  /// Each tensor's copy in the type that it does not have.
  DenseMap<Value, Value> copies;
};

struct Precision : impl::PrecisionPassBase<Precision> {
  using Base::Base;

  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    mlir::Builder types(&getContext());
    if (precision == "bf16" || precision == "f16" || precision == "fp8") {
      Rounder(body, precision == "f16" ? types.getF16Type() : types.getBF16Type(),
              reducesInBf16 && precision != "f16")
          .run();
    } else if (precision == "tf32") {
      for (Operation &op : body)
        if (gainsFromRounding(&op))
          nn::kTf32.mark(&op);
    } else if (precision != "f32") {
      emitError(getOperation().getLoc()) << "unknown precision '" << precision << "'";
      signalPassFailure();
    }
    if (reducesInBf16)
      roundScatteredGradients(body);
  }
};

} // namespace
} // namespace gpipe
