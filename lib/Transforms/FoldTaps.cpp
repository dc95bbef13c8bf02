// No pixel meets a tap that the filter lacks: a zero there would turn an infinity into NaN, and
// carry a NaN beyond its windows.

#include "Passes.h"
#include "gpipe/contract.h"
#include "nn/Builder.h"

#include <numeric>

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_FOLDTAPSPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;
using runtime::cuda::kChannelUnit;

/// A convolution, while its last spatial axis is being rewritten.
class Folding {
public:
  explicit Folding(ConvOp op)
      : op(op), b(op), image(op.getInput()), filter(op.getFilter()), axis(rankOf(image) - 2),
        sizes(op.getWindow().getSize()), strides(op.getWindow().getStrides()),
        dilations(op.getWindow().getDilations()), padding(op.getWindow().getPadding()) {}

  void run() {
    constexpr int64_t kMostTaps = 16;
    if (dilations.back() == 1)
      mergePixels(std::gcd(std::gcd(sizes.back(), strides.back()),
                           std::gcd(padding.back(), shapeOf(image)[axis])));
    // cuDNN takes little more than half as long over 32 channels as over 24.
    int64_t taps = sizes.back(),
            folded = std::max<int64_t>(llvm::PowerOf2Ceil(taps * channels()), kChannelUnit);
    if (taps <= kMostTaps && channels() < kChannelUnit && folded < taps * kChannelUnit)
      gatherTaps(folded);
    if (image != op.getInput())
      op.replaceAllUsesWith(
          b.make<ConvOp>(op.getType(), image, filter,
                         WindowAttr::get(op.getContext(), sizes, strides, dilations, padding), 1));
  }

private:
  int64_t channels() const { return shapeOf(image).back(); }

  /// So many neighbours become one pixel, which moves nothing.
  Value merged(Value tensor, int64_t pixels) {
    Shape shape(shapeOf(tensor));
    shape[axis] /= pixels;
    shape.back() *= pixels;
    return b.reshape(tensor, shape);
  }

  void mergePixels(int64_t pixels) {
    image = merged(image, pixels);
    filter = merged(filter, pixels);
    for (Shape *field : {&sizes, &strides, &padding})
      field->back() /= pixels;
  }

  /// Each position of the result gets a pixel with all that its window reads on the axis.
  void gatherTaps(int64_t folded) {
    int64_t width = shapeOf(image)[axis], stride = strides.back(), outputs = shapeOf(op)[axis];
    Shape shape(shapeOf(image)), before(shape.size(), 0);
    shape[axis] = outputs;
    shape.back() = folded;
    Value windows = b.full(shape, elementOf(image), 0);
    for (int64_t tap = 0; tap < sizes.back(); ++tap) {
      int64_t offset = tap * dilations.back() - padding.back();
      int64_t first = std::max<int64_t>(llvm::divideCeilSigned(-offset, stride), 0),
              end = std::min(llvm::divideCeilSigned(width - offset, stride), outputs);
      before[axis] = first;
      before.back() = tap * channels();
      if (first < end)
        windows =
            b.add(windows,
                  b.make<PadOp>(windows.getType(),
                                b.slice(image, axis, first * stride + offset, end - first, stride),
                                before));
    }
    filter = b.pad(merged(filter, sizes.back()), axis + 1, 0, folded - sizes.back() * channels());
    image = windows;
    sizes.back() = strides.back() = dilations.back() = 1;
    padding.back() = 0;
  }

  ConvOp op;
  nn::Builder b;
  Value image, filter;
  int64_t axis;
  Shape sizes, strides, dilations, padding;
};

struct FoldTaps : impl::FoldTapsPassBase<FoldTaps> {
  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    for (auto op : llvm::to_vector(body.getOps<ConvOp>()))
      if (op.getGroups() == 1 && shapeOf(op.getInput()).back() < kChannelUnit &&
          sizeOf(op.getInput()) > 0)
        Folding(op).run();
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
