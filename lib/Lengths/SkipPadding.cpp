#include "Passes.h"
#include "nn/Builder.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_SKIPPADDINGPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

InputOp findSequence(ModelOp model, StringRef name) {
  for (auto input : model.getOps<InputOp>())
    if (input.getName() == name && rankOf(input) == 2 && input.getBatchAxis() == 0)
      return input;
  return {};
}

/// Whether an output of two axes has a number for each token, and not features that happen to be as
/// many.
bool followsRowsOfTokens(Value output) {
  Operation *op = viewedTensor(output).getDefiningOp();
  if (auto gemm = dyn_cast<MatmulOp>(op))
    return sizeOf(gemm) / shapeOf(gemm).back() == sizeOf(output);
  auto *own = isElementwise(op)
                  ? llvm::find_if(op->getOpOperands(),
                                  [&](OpOperand &operand) {
                                    return sizeOf(viewedTensor(operand.get())) >= sizeOf(output) &&
                                           isFloat(operand.get());
                                  })
                  : nullptr;
  return own && own != op->getOpOperands().end() && followsRowsOfTokens(own->get());
}

struct SkipPadding : impl::SkipPaddingPassBase<SkipPadding> {
  /// A model that takes no mask gets one for its tokens, for this alone.
  static Value maskFor(ModelOp model, StringRef prefix) {
    std::string name = (prefix + names::kMask).str();
    InputOp tokens = findSequence(model, (prefix + names::kTokens).str());
    if (InputOp mask = findSequence(model, name); mask || !tokens)
      return mask ? mask.getResult() : Value();
    nn::Builder b(tokens);
    auto mask = b.create<InputOp>(typeOf(tokens).clone(b.builder.getI64Type()), InputSource::Data,
                                  name, tokens.getBatchAxisAttr(), IntegerAttr());
    mask.setFallback(Fallback::Ones);
    return mask;
  }

  void runOnOperation() override {
    ModelOp model = getOperation();
    if (model.getSymName() != StringRef(names::kInfer))
      return;
    Value own = maskFor(model, ""), ofDecoder = maskFor(model, "decoder_");
    if (!own && !ofDecoder) {
      emitError(model.getLoc()) << "--skip-padding needs an input '" << StringRef(names::kMask)
                                << "' or '" << StringRef(names::kTokens)
                                << "' of [samples, positions]";
      return signalPassFailure();
    }
    for (auto output : model.getOps<OutputOp>()) {
      Value value = output.getValue();
      Value mask = ofDecoder && !output.getName().starts_with("encoder") ? ofDecoder : own;
      if (!mask || !isFloat(value) || output.getBatchAxis() != 0 ||
          shapeOf(value).take_front(2) != shapeOf(mask) ||
          (rankOf(value) == 2 && !followsRowsOfTokens(value)))
        continue;
      nn::Builder b(output);
      Shape column(shapeOf(mask));
      column.resize(rankOf(value), 1);
      output.getValueMutable().assign(
          b.keepIf(b.reshape(b.compare(Predicate::Ne, mask, 0), column), value));
    }
    eraseDeadOps(*model.getBody());
  }
};

} // namespace
} // namespace gpipe
