#include "Passes.h"
#include "nn/Builder.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_SINKTRANSPOSESPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// Repeats `op` on operands that are transposed by `permutation`.
Value applyTransposed(nn::Builder &b, Operation *op, ArrayRef<int64_t> permutation) {
  auto operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return b.transpose(operand, permutation); });
  return b.reapplyTransposed(op, operands, permutation);
}

/// The channels-first view of an image whose groups of channels are the rows of `norm`, if any is.
TransposeOp groupedImageOf(NormalizeOp norm, const DenseSet<Value> &images) {
  Value rows = norm.getInput();
  while (auto reshape = rows.getDefiningOp<ReshapeOp>())
    rows = reshape.getInput();
  auto view = rows.getDefiningOp<TransposeOp>();
  if (!view || !images.contains(view.getInput()) || !norm.getScale().use_empty())
    return {};
  Shape channelsFirst = axisRange(0, rankOf(view));
  std::rotate(channelsFirst.begin() + 1, channelsFirst.end() - 1, channelsFirst.end());
  int64_t pixels = product(shapeOf(view).drop_front(2)), row = shapeOf(norm.getInput()).back();
  bool takesGroups = row % pixels == 0 && shapeOf(view)[1] % (row / pixels) == 0;
  return takesGroups && view.getPermutation() == ArrayRef(channelsFirst) ? view : nullptr;
}

/// Sums over the pixels first, for all channels at once, and then over each group's channels.
Value normalizeChannelsLast(nn::Builder &b, NormalizeOp norm, Value image) {
  int64_t samples = shapeOf(image).front(), channels = shapeOf(image).back();
  int64_t pixels = sizeOf(image) / samples / channels, row = shapeOf(norm.getInput()).back();
  Shape groups{samples, channels / (row / pixels), row / pixels};
  auto meanOfGroups = [&](Value values) {
    Value sums = b.reshape(b.reduce(Reduction::Sum, values, 1), groups);
    return b.mul(b.reduceRows(Reduction::Sum, sums), 1 / static_cast<double>(row));
  };
  // A copy, so that large kernels read it as plainly as a bias.
  auto byChannel = [&](Value values) {
    return b.unary(UnaryKind::Copy, b.reshape(b.broadcast(values, groups), {samples, 1, channels}));
  };
  Value x = b.reshape(image, {samples, pixels, channels});
  Value centred = b.sub(x, byChannel(meanOfGroups(x)));
  Value variance = b.add(meanOfGroups(b.mul(centred, centred)), norm.getEpsilon().convertToFloat());
  return b.reshape(b.mul(centred, byChannel(b.div(1, b.unary(UnaryKind::Sqrt, variance)))),
                   shapeOf(image));
}

void sinkTransposes(Block &body) {
  // Other transposes stay: sinking one into a residual stream would make every row strided.
  DenseSet<Value> images;
  auto transposedImage = [&](Operation *op) -> TransposeOp {
    for (Value operand : op->getOperands())
      if (auto transpose = operand.getDefiningOp<TransposeOp>())
        if (images.contains(transpose.getInput()))
          return transpose;
    return {};
  };

  for (Operation &op : body) {
    nn::Builder b(&op);
    TransposeOp inner = transposedImage(&op);
    bool commutes = isElementwise(&op) || isa<ConcatOp, PadOp>(op);
    auto norm = dyn_cast<NormalizeOp>(op);
    if (TransposeOp view = norm ? groupedImageOf(norm, images) : nullptr) {
      Value image = normalizeChannelsLast(b, norm, view.getInput());
      images.insert(image);
      norm.getResult().replaceAllUsesWith(
          b.reshape(b.transpose(image, view.getPermutation()), shapeOf(norm.getInput())));
    } else if (auto reshape = dyn_cast<ReshapeOp>(op);
               reshape && reshape.getInput().getDefiningOp<ReshapeOp>()) {
      reshape.replaceAllUsesWith(
          b.reshape(reshape.getInput().getDefiningOp()->getOperand(0), shapeOf(reshape)));
    } else if (auto outer = dyn_cast<TransposeOp>(op); outer && inner) {
      outer.replaceAllUsesWith(b.transpose(inner, outer.getPermutation()));
    } else if (commutes && inner) {
      Value image = applyTransposed(b, &op, invertPermutation(inner.getPermutation()));
      images.insert(image);
      op.getResult(0).replaceAllUsesWith(b.transpose(image, inner.getPermutation()));
    } else if (isa<ConvOp, ConvInputGradOp, PoolOp>(op) ||
               ((commutes || norm) &&
                llvm::any_of(op.getOperands(), [&](Value x) { return images.contains(x); }))) {
      images.insert(op.getResult(0));
    }
  }
}

void storeFiltersTransposed(Block &body) {
  for (auto weight : body.getOps<WeightOp>()) {
    if (!weight->hasOneUse() || weight.getPermutation() || kEncoding.isOn(weight))
      continue;
    auto transpose = dyn_cast<TransposeOp>(*weight->user_begin());
    if (!transpose || !llvm::all_of(transpose->getUsers(), llvm::IsaPred<ConvOp, ConvInputGradOp>))
      continue;
    transpose.replaceAllUsesWith(nn::Builder(weight).make<WeightOp>(
        transpose.getType(), weight.getRole(), weight.getName(), transpose.getPermutationAttr()));
  }
}

struct SinkTransposes : impl::SinkTransposesPassBase<SinkTransposes> {
  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    sinkTransposes(body);
    storeFiltersTransposed(body);
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
