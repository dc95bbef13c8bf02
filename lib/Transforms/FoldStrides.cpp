#include "Passes.h"
#include "Patches.h"
#include "nn/Builder.h"

#include <numeric>

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_FOLDSTRIDESPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// Tensor cores sum over so many channels at once, and cuDNN pads fewer to half of that.
constexpr int64_t kChannelUnit = 16;

/// `tensor` after `before` zeros on each axis, padded or cut to `shape`.
Value place(nn::Builder &b, Value tensor, ArrayRef<int64_t> before, ArrayRef<int64_t> shape) {
  for (int64_t axis = 0; axis < rankOf(tensor); ++axis)
    tensor = b.slice(tensor, axis, 0, std::min(shapeOf(tensor)[axis], shape[axis] - before[axis]));
  return b.make<PadOp>(typeOf(tensor).clone(shape), tensor, before);
}

/// A convolution on blocks of pixels, each as large as its strides.
class Folding {
public:
  explicit Folding(ConvOp op) : op(op), strides(op.getWindow().getStrides()) {
    WindowAttr window = op.getWindow();
    for (auto [size, stride, padding] : llvm::zip(window.getSize(), strides, window.getPadding())) {
      // Zeros before the filter make the padding whole blocks.
      blocksBefore.push_back(llvm::divideCeilSigned(padding, stride));
      tapsBefore.push_back(blocksBefore.back() * stride - padding);
      sizes.push_back(llvm::divideCeilSigned(tapsBefore.back() + size, stride));
    }
    channels = llvm::alignTo(shapeOf(op.getInput()).back(),
                             kChannelUnit / std::gcd(kChannelUnit, product(strides)));
  }

  /// Whether it multiplies fewer zeros than cuDNN would.
  bool gains() {
    WindowAttr window = op.getWindow();
    for (auto [size, padding] : llvm::zip(window.getSize(), window.getPadding()))
      if (padding > size / 2)
        return false;
    return op.getGroups() == 1 && product(window.getDilations()) == 1 &&
           shapeOf(op.getInput()).back() < kChannelUnit / 2 &&
           product(sizes) * product(strides) * channels <
               product(window.getSize()) * kChannelUnit / 2;
  }

  void apply() {
    nn::Builder b(op);
    Shape ones(sizes.size(), 1), zeros(sizes.size(), 0), blocks;
    for (auto [size, outputs] : llvm::zip(sizes, shapeOf(op).drop_front()))
      blocks.push_back(outputs + size - 1);
    Value image = fold(b, op.getInput(), zeros, blocksBefore, blocks),
          filter = fold(b, op.getFilter(), tapsBefore, zeros, sizes);
    op.replaceAllUsesWith(b.make<ConvOp>(op.getType(), image, filter,
                                         WindowAttr::get(op.getContext(), sizes, ones, ones, zeros),
                                         1));
  }

private:
  /// Puts zeros before the pixels, makes each block's pixels its channels, and puts zeros around
  /// the blocks.
  Value fold(nn::Builder &b, Value tensor, ArrayRef<int64_t> pixelsBefore,
             ArrayRef<int64_t> emptyBlocks, ArrayRef<int64_t> blocks) const {
    Shape whole(shapeOf(tensor)), before(whole.size(), 0);
    for (auto [number, stride] : llvm::enumerate(strides)) {
      before[number + 1] = pixelsBefore[number];
      whole[number + 1] = llvm::alignTo(pixelsBefore[number] + whole[number + 1], stride);
    }
    Patches patches(whole, strides);
    tensor = b.transpose(b.reshape(place(b, tensor, before, whole), patches.split), patches.order);

    Shape folded{whole.front()};
    llvm::append_range(folded, blocks);
    Shape padded = folded;
    llvm::append_range(padded, strides);
    padded.push_back(channels);
    folded.push_back(product(strides) * channels);
    before.assign(padded.size(), 0);
    llvm::copy(emptyBlocks, before.begin() + 1);
    return b.reshape(place(b, tensor, before, padded), folded);
  }

  ConvOp op;
  ArrayRef<int64_t> strides;
  Shape sizes, blocksBefore, tapsBefore;
  /// Of each pixel, with zeros.
  int64_t channels;
};

struct FoldStrides : impl::FoldStridesPassBase<FoldStrides> {
  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    for (auto op : llvm::to_vector(body.getOps<ConvOp>()))
      if (Folding folding(op); folding.gains())
        folding.apply();
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
