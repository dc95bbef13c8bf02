// Tags ops with the type that their results are stored in, and adds copies where a library needs
// another. No op changes its arithmetic, which is always in 32 bits.

#include "Passes.h"
#include "nn/Builder.h"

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
  return isContraction(op) && !(isOuterProduct && phaseOf(op) == Phase::Forward);
}

bool isReadWide(Value tensor) {
  return llvm::any_of(readersOf(tensor), [](OpOperand *reader) {
    return isa<AccumulateOp, TotalOp, AdvanceOp, OutputOp>(reader->getOwner());
  });
}

/// These turn a small error in their input into a large one, or leave the range of float16.
bool magnifies(Operation *op) {
  auto unary = dyn_cast<UnaryOp>(op);
  auto binary = dyn_cast<BinaryOp>(op);
  return (unary && unary.getKind() == UnaryKind::Exp) ||
         (binary && binary.getKind() == BinaryKind::Pow);
}

bool isMaskOrStatistics(OpOperand &operand) {
  constexpr unsigned kHeads = 3;
  if (auto gradient = dyn_cast<AttentionGradOp>(operand.getOwner());
      gradient &&
      (&operand == &gradient.getOutputMutable() || &operand == &gradient.getGradientMutable()))
    return false;
  return isa<AttentionOp, AttentionGradOp>(operand.getOwner()) &&
         operand.getOperandNumber() >= kHeads;
}

class Rounder {
public:
  Rounder(Block &body, Type narrow)
      : body(body), narrow(narrow), wide(Float32Type::get(narrow.getContext())) {}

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
      else if (isa<ReduceOp>(op) && phaseOf(op) == Phase::WeightGradient)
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
    for (OpOperand *reader : readersOf(weight))
      if (auto lookup = dyn_cast<GatherOp>(reader->getOwner())) {
        nn::Builder b(lookup);
        b.builder.setInsertionPointAfter(lookup);
        auto widened = b.create<UnaryOp>(UnaryKind::Copy, lookup);
        lookup.getResult().replaceAllUsesExcept(widened, widened);
      }
  }

  bool staysNarrow(Operation *op) const {
    Value result = op->getResult(0);
    if (!isFloat(result) || magnifies(op) || phaseOf(op) == Phase::Update || isReadWide(result))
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

  void visitLibraryCall(Operation *op) {
    if (isa<ScatterAddOp>(op))
      return;
    Type inputs = gainsFromRounding(op) ? narrow : wide;
    if (isa<PoolOp, PoolGradOp, GatherOp, StepOp, StackOp>(op))
      inputs = storageOf(op->getOperand(0));
    Type results = isa<MatmulOp, LinearOp>(op) && isReadWide(op->getResult(0)) ? wide : inputs;
    if (!isa<OutputOp>(op) && isa<FloatType>(results))
      setStorage(op, results);

    for (OpOperand &operand : op->getOpOperands()) {
      bool isBias = isa<LinearOp>(op) && operand.getOperandNumber() == 2;
      if (isFloat(operand.get()))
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
  static Value makeCopy(Value tensor, Type storage, Operation *reader) {
    Operation *producer = tensor.getDefiningOp();
    nn::Builder b(isSource(producer) ? reader : producer);
    b.builder.setInsertionPointAfter(producer);
    if (isSource(producer))
      b.phase = Phase::Forward;
    auto weight = dyn_cast<WeightOp>(producer);
    Value copy = weight && weight.getRole() != WeightRole::Rounded
                     ? b.make<WeightOp>(weight.getType(), WeightRole::Rounded, weight.getName(),
                                        weight.getPermutationAttr())
                     : b.unary(UnaryKind::Copy, tensor);
    setStorage(copy.getDefiningOp(), storage);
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
  /// Each tensor's copy in the type that it does not have.
  DenseMap<Value, Value> copies;
};

struct Precision : impl::PrecisionPassBase<Precision> {
  using Base::Base;

  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    mlir::Builder types(&getContext());
    if (precision == "bf16" || precision == "f16") {
      Rounder(body, precision == "f16" ? types.getF16Type() : types.getBF16Type()).run();
    } else if (precision == "tf32") {
      for (Operation &op : body)
        if (gainsFromRounding(&op))
          nn::kTf32.mark(&op);
    } else if (precision != "f32") {
      emitError(getOperation().getLoc()) << "unknown precision '" << precision << "'";
      signalPassFailure();
    }
  }
};

} // namespace
} // namespace gpipe
