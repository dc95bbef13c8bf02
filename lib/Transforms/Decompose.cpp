#include "Passes.h"
#include "nn/Builder.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_DECOMPOSEPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;
using Results = SmallVector<Value, 2>;

Results decompose(nn::Builder &b, SoftmaxOp op) {
  Value x = op.getInput();
  Value weights = b.unary(UnaryKind::Exp, b.sub(x, b.reduceRows(Reduction::Max, x)));
  Value y = b.mul(weights, b.div(1, b.reduceRows(Reduction::Sum, weights)));
  return {op.getSafe() ? b.keepIf(b.compare(Predicate::Eq, y, y), y) : y};
}

Results decompose(nn::Builder &b, NormalizeOp op) {
  // Two passes, since the mean of squares less the squared mean can cancel to nothing.
  Value centred = b.sub(op.getInput(), b.meanOfRows(op.getInput()));
  Value variance = b.meanOfRows(b.mul(centred, centred));
  Value scale =
      b.div(1, b.unary(UnaryKind::Sqrt, b.add(variance, op.getEpsilon().convertToFloat())));
  return {b.mul(centred, scale), scale};
}

Results decompose(nn::Builder &b, CrossEntropyOp op) {
  // The sweeps of the logits come last, where the gradient's kernel can take them in.
  Value x = op.getLogits(), valid = b.compare(Predicate::Ge, op.getLabels(), 0);
  Value largest = b.reduceRows(Reduction::Max, x);
  Value total = b.reduceRows(Reduction::Sum, b.unary(UnaryKind::Exp, b.sub(x, largest)));
  Value logSumExp = b.add(b.unary(UnaryKind::Log, total), largest);
  Value labelled =
      b.reduceRows(Reduction::Sum, b.keepIf(b.oneHot(op.getLabels(), shapeOf(x).back()), x));
  Value loss = b.sub(logSumExp, labelled);
  return {b.keepIf(valid, loss), logSumExp};
}

/// Pads each input to the result's shape and selects among them, which fuses like any elementwise
/// op.
Results decompose(nn::Builder &b, ConcatOp op) {
  auto axis = static_cast<int64_t>(op.getAxis());
  int64_t length = shapeOf(op)[axis], start = 0;
  Value position =
      b.positions(shapeOf(op), axis, b.builder.getIntegerType(llvm::isInt<32>(length) ? 32 : 64));
  Value result;
  for (Value input : op.getInputs()) {
    int64_t size = shapeOf(input)[axis];
    Value padded = b.pad(input, axis, start, length - start - size);
    result = start == 0 ? padded
                        : b.select(b.compare(Predicate::Lt, position, static_cast<double>(start)),
                                   result, padded);
    start += size;
  }
  return {result};
}

struct Decompose : impl::DecomposePassBase<Decompose> {
  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    for (Operation &op : body)
      TypeSwitch<Operation *>(&op).Case<SoftmaxOp, NormalizeOp, CrossEntropyOp, ConcatOp>(
          [](auto composite) {
            nn::Builder b(composite);
            composite->replaceAllUsesWith(decompose(b, composite));
          });
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
