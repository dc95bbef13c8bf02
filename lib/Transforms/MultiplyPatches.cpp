#include "Passes.h"
#include "gpipe/contract.h"
#include "nn/Builder.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_MULTIPLYPATCHESPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// An image with each spatial axis split in two, and the order that puts each patch's pixels last.
struct Patches {
  Patches(ArrayRef<int64_t> image, ArrayRef<int64_t> window) : split{image.front()}, order{0} {
    Shape inner;
    for (auto [length, size] : llvm::zip(image.drop_front(), window)) {
      order.push_back(std::ssize(split));
      inner.push_back(std::ssize(split) + 1);
      split.append({length / size, size});
    }
    order.append(inner);
    order.push_back(std::ssize(split));
    split.push_back(image.back());
  }

  Shape split, order;
};

/// Whether the windows tile `image` exactly.
template <typename Op>
bool takesPatches(Op op, Value image) {
  WindowAttr window = op.getWindow();
  for (auto [axis, size] : llvm::enumerate(window.getSize()))
    if (window.getStrides()[axis] != size || window.getPadding()[axis] != 0 ||
        (size > 1 && window.getDilations()[axis] != 1) || shapeOf(image)[axis + 1] % size != 0)
      return false;
  return op.getGroups() == 1;
}

Value withRows(nn::Builder &b, Value tensor, int64_t rows) {
  return b.reshape(tensor, {rows, sizeOf(tensor) / rows});
}

int64_t pixelsOf(Value image) { return product(shapeOf(image).drop_back()); }

Value multiply(nn::Builder &b, ConvOp op) {
  Patches patches(shapeOf(op.getInput()), op.getWindow().getSize());
  Value rows = b.transpose(b.reshape(op.getInput(), patches.split), patches.order);
  Value filter = withRows(b, op.getFilter(), shapeOf(op).back());
  return b.matmul(withRows(b, rows, pixelsOf(op)), b.swapLastAxes(filter));
}

Value multiply(nn::Builder &b, ConvInputGradOp op) {
  Patches patches(shapeOf(op), op.getWindow().getSize());
  Value rows = b.matmul(withRows(b, op.getOutput(), pixelsOf(op.getOutput())),
                        withRows(b, op.getFilter(), shapeOf(op.getOutput()).back()));
  return b.transpose(b.reshape(rows, permute(patches.split, patches.order)),
                     invertPermutation(patches.order));
}

template <typename Op>
void replaceIfPatches(Op op, Value image, bool fewChannelsOnly) {
  if (!takesPatches(op, image) ||
      (fewChannelsOnly && shapeOf(image).back() >= runtime::cuda::kChannelUnit))
    return;
  nn::Builder b(op);
  op.replaceAllUsesWith(b.reshape(multiply(b, op), shapeOf(op)));
}

struct MultiplyPatches : impl::MultiplyPatchesPassBase<MultiplyPatches> {
  using Base::Base;

  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    for (Operation &op : body)
      if (auto forward = dyn_cast<ConvOp>(op))
        replaceIfPatches(forward, forward.getInput(), fewChannelsOnly);
      else if (auto transposed = dyn_cast<ConvInputGradOp>(op))
        replaceIfPatches(transposed, transposed, fewChannelsOnly);
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
