#include "Lengths/TokenStrides.h"

#include "Batching/BatchStrides.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// For a slice, a pad or a concatenation along the positions.
std::optional<TokenRead> readAlongPositions(OpOperand &operand, TokenStrides result) {
  Operation *op = operand.getOwner();
  int64_t axis = axisOfBatch(op->getResult(0), result.position, result.length).value();
  if (shapeOf(op->getResult(0))[axis] != result.length)
    return std::nullopt;
  int64_t length = shapeOf(operand.get())[axis];
  TokenRead read{{0, length > 1 ? innerSize(operand.get(), axis) : 0, length}};
  if (auto slice = dyn_cast<SliceOp>(op); slice && slice.getSteps()[axis] == 1)
    read.shift = slice.getStarts()[axis];
  else if (auto pad = dyn_cast<PadOp>(op))
    read.shift = -pad.getBefore()[axis];
  else if (isa<ConcatOp>(op))
    for (Value earlier : op->getOperands().take_front(operand.getOperandNumber()))
      read.shift -= shapeOf(earlier)[axis];
  else
    return std::nullopt;
  return length > 0 ? std::optional(read) : std::nullopt;
}

std::optional<TokenRead> readOf(OpOperand &operand, TokenStrides result, int64_t samples) {
  Operation *op = operand.getOwner();
  auto follow = [&](int64_t stride, int64_t count) -> std::optional<int64_t> {
    if (count == 1)
      return 0;
    std::optional<int64_t> own = strideInOperand(operand, stride, count);
    return own && axisOfBatch(operand.get(), *own, count) ? own : std::nullopt;
  };
  std::optional<int64_t> sample = follow(result.sample, samples);
  std::optional<int64_t> position = follow(result.position, result.length);
  if ((sample && position) || isa<BroadcastOp, GatherOp, MatmulOp, RoutedMatmulOp>(op))
    return TokenRead{{sample.value_or(0), position.value_or(0), result.length}};
  std::optional<TokenRead> read = sample ? readAlongPositions(operand, result) : std::nullopt;
  if (read && sample)
    read->strides.sample = *sample;
  return read;
}

std::optional<SmallVector<TokenRead>> readsOfConvolution(ConvOp conv, TokenStrides result,
                                                         int64_t samples) {
  WindowAttr window = conv.getWindow();
  if (rankOf(conv) != 3 || shapeOf(conv)[0] != samples || result != samplesFirst(conv) ||
      window.getStrides()[0] != 1 || shapeOf(conv.getInput())[1] < 2)
    return std::nullopt;
  return SmallVector<TokenRead>{{samplesFirst(conv.getInput()), -window.getPadding()[0],
                                 (window.getSize()[0] - 1) * window.getDilations()[0]},
                                {}};
}

/// Whether a token without a gradient passes none on, as for an activation function.
bool isPointwise(CustomGradientOp custom) {
  auto hasItsShape = [&](Value x) { return shapeOf(x) == shapeOf(custom.getResult(0)); };
  return custom.getNumResults() == 1 && llvm::all_of(custom.getOperands(), hasItsShape) &&
         llvm::all_of(custom.getFormulas(), [](Operation *op) { return isElementwise(op); }) &&
         custom.isLinear();
}

} // namespace

std::optional<SmallVector<TokenRead>> readsOfTokens(Operation *op, TokenStrides result,
                                                    int64_t samples) {
  if (auto conv = dyn_cast<ConvOp>(op))
    return readsOfConvolution(conv, result, samples);
  if (auto custom = dyn_cast<CustomGradientOp>(op);
      isa<IncomingGradientOp>(op) || (custom && isPointwise(custom)))
    return SmallVector<TokenRead>(op->getNumOperands(), {result});
  bool isKnown = isa<RemapsAxes, ReshapeOp, DetachOp, GatherOp, MatmulOp, RoutedMatmulOp>(op) &&
                 !isa<LoopEdge>(op);
  if (!isKnown ||
      llvm::any_of(op->getResults().drop_front(), [](Value x) { return !x.use_empty(); }))
    return std::nullopt;
  SmallVector<TokenRead> reads;
  for (OpOperand &operand : op->getOpOperands()) {
    std::optional<TokenRead> read = readOf(operand, result, samples);
    if (!read)
      return std::nullopt;
    reads.push_back(*read);
  }
  if (isa<RoutedMatmulOp>(op))
    return reads[1].strides.isAbsent() && reads[2].strides.hasTokens(samples) ? std::optional(reads)
                                                                              : std::nullopt;
  if (!isa<GatherOp, MatmulOp>(op))
    return reads;
  TokenStrides first = reads[0].strides, second = reads[1].strides;
  bool isByRows = first.hasTokens(samples) && second.isAbsent();
  bool isSupported = isa<GatherOp>(op)
                         ? isByRows || (first.isAbsent() && second.hasTokens(samples))
                         : (isByRows && product(shapeOf(op->getOperand(1)).drop_back(2)) == 1) ||
                               (first.hasTokens(samples) && second.hasTokens(samples));
  return isSupported ? std::optional(reads) : std::nullopt;
}

int64_t halfWindowOf(ConvOp conv) {
  int64_t taps = conv.getWindow().getSize()[0], dilation = conv.getWindow().getDilations()[0];
  return ((taps - 1) * dilation % 2 == 0 ? taps - 1 : taps) * dilation / 2;
}

SmallVector<TokenStrides> possibleTokens(ArrayRef<int64_t> shape, int64_t samples) {
  SmallVector<TokenStrides> possible;
  auto inner = [&](size_t axis) { return product(shape.drop_front(axis + 1)); };
  for (auto [axis, size] : llvm::enumerate(shape)) {
    for (size_t other = 0; other < shape.size(); ++other)
      if (samples > 1 && size == samples && other != axis && shape[other] > 1)
        possible.push_back({inner(axis), inner(other), shape[other]});
    if (int64_t length = size / samples; size % samples == 0 && length > 1) {
      possible.push_back({samples > 1 ? inner(axis) * length : 0, inner(axis), length});
      if (samples > 1)
        possible.push_back({inner(axis), inner(axis) * samples, length});
    }
  }
  return possible;
}

Shape packedShape(Value tensor, TokenStrides strides, int64_t samples, int64_t rows) {
  Shape shape(shapeOf(tensor));
  for (auto [stride, count] :
       {std::pair{strides.sample, samples}, {strides.position, strides.length}})
    if (stride != 0)
      shape[axisOfBatch(tensor, stride, count).value()] /= count;
  shape.insert(shape.begin(), rows);
  return shape;
}

TokenStrides samplesFirst(Value tensor) {
  ArrayRef<int64_t> shape = shapeOf(tensor);
  return {shape[0] > 1 ? innerSize(tensor, 0) : 0, innerSize(tensor, 1), shape[1]};
}

TokenStrides positionsFirst(Value tensor, int64_t samples) {
  return {samples > 1 ? innerSize(tensor, 1) : 0, innerSize(tensor, 0), shapeOf(tensor)[0]};
}

} // namespace gpipe
