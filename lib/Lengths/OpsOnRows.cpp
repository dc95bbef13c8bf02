#include "Lengths/OpsOnRows.h"

#include "Batching/BatchStrides.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {

Value repeatOnRows(nn::Builder &b, Operation *op, TokenStrides strides, int64_t samples,
                   ValueRange operands) {
  Shape shape = packedShape(op->getResult(0), strides, samples, shapeOf(operands.front()).front());
  if (isa<ReshapeOp>(op))
    return b.reshape(operands.front(), shape);
  if (isa<BroadcastOp>(op)) {
    // One broadcast instead of two, so that a bias's gradient is one sum.
    auto inner = operands.front().getDefiningOp<BroadcastOp>();
    return b.broadcast(inner ? inner.getInput() : operands.front(), shape);
  }
  Operation *copy = b.builder.clone(*op);
  copy->setOperands(operands);
  for (OpResult result : copy->getResults()) {
    shape.back() = result.getResultNumber() == 0 ? shape.back() : 1;
    result.setType(typeOf(result).clone(shape));
  }
  int64_t axis = axisOfBatch(op->getResult(0), strides.position, strides.length).value();
  auto cleared = [&](ArrayRef<int64_t> offsets) {
    Shape own(offsets);
    own[axis] = 0;
    return own;
  };
  if (auto slice = dyn_cast<SliceOp>(copy))
    slice.setStarts(cleared(slice.getStarts()));
  if (auto pad = dyn_cast<PadOp>(copy))
    pad.setBefore(cleared(pad.getBefore()));
  if (auto remaps = dyn_cast<RemapsAxes>(copy))
    remaps.remapAxes(axisRange(kNewAxis, rankOf(op->getResult(0))));
  return copy->getNumResults() == 1 ? b.fold(copy) : copy->getResult(0);
}

Value joinAlongPositions(nn::Builder &b, Operation *op, TokenStrides strides, int64_t samples,
                         PackedRows &rows, ArrayRef<Value> operands, ArrayRef<TokenRead> reads) {
  if (isa<PadOp>(op))
    return rows.keepWithin(b, repeatOnRows(b, op, strides, samples, operands), reads.front().shift,
                           reads.front().strides.length);
  Value joined = operands.front();
  for (auto [part, read] : llvm::drop_begin(llvm::zip_equal(operands, reads))) {
    Value isEarlier =
        b.compare(Predicate::Lt, rows.positionsLike(b, part), static_cast<double>(-read.shift));
    joined = b.select(isEarlier, joined, part);
  }
  return joined;
}

Value multiplyRows(nn::Builder &b, MatmulOp gemm, ArrayRef<Value> operands) {
  if (operands[1])
    return b.matmul(operands[0], operands[1]);
  int64_t depth = shapeOf(operands[0]).back();
  return b.matmul(b.reshape(operands[0], {sizeOf(operands[0]) / depth, depth}),
                  b.reshape(gemm.getRhs(), shapeOf(gemm.getRhs()).take_back(2)));
}

Value routeRows(nn::Builder &b, RoutedMatmulOp gemm, ArrayRef<Value> operands) {
  int64_t rows = sizeOf(operands[2]);
  return b.routedMatmul(b.reshape(operands[0], {rows, shapeOf(operands[0]).back()}), gemm.getRhs(),
                        b.reshape(operands[2], rows));
}

Value gatherRows(nn::Builder &b, GatherOp gather, ArrayRef<Value> operands) {
  int64_t axis = gather.getAxisAttr().getInt();
  if (operands[0])
    return b.gather(operands[0], gather.getIndices(), axis + 1);
  return b.moveAxis(b.gather(gather.getTable(), operands[1], axis), axis, 0);
}

} // namespace gpipe
