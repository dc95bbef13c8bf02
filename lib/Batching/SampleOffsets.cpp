#include "Batching/SampleOffsets.h"

#include <bit>

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;
using Offset = std::optional<SampleOffset>;

constexpr int kDeepest = 2048;

/// Only one coordinate may move, and it must be the sample's own on an axis that holds the batch.
Offset offsetOfFlatIndex(FlatIndexOp op, ArrayRef<SampleOffset> coordinates, int64_t batch) {
  auto moves = [](SampleOffset x) { return x.step != 0; };
  size_t axis = llvm::find_if(coordinates, moves) - coordinates.begin();
  SampleOffset moving = coordinates[axis];
  if (llvm::count_if(coordinates, moves) > 1 || !moving.isOwnBlock ||
      moving.step * batch != op.getShape()[axis])
    return std::nullopt;
  return SampleOffset{moving.step * product(op.getShape().drop_front(axis + 1)), true};
}

Offset offsetOfArithmetic(BinaryOp op, SampleOffset lhs, SampleOffset rhs) {
  constexpr int64_t kLargest = int64_t{1} << 31U; // So that no step overflows.
  if (std::max(std::abs(lhs.step), std::abs(rhs.step)) > kLargest)
    return std::nullopt;
  if (op.getKind() == BinaryKind::Add || op.getKind() == BinaryKind::Sub) {
    if (uniformValue(op.getRhs()) == 0)
      return lhs;
    return SampleOffset{op.getKind() == BinaryKind::Add ? lhs.step + rhs.step
                                                        : lhs.step - rhs.step};
  }
  SampleOffset moving = lhs.step != 0 ? lhs : rhs;
  double factor = uniformValue(lhs.step != 0 ? op.getRhs() : op.getLhs()).value_or(0);
  if (op.getKind() != BinaryKind::Mul || factor < 1 || factor > kLargest)
    return std::nullopt;
  return SampleOffset{moving.step * static_cast<int64_t>(factor), moving.isOwnBlock};
}

Offset combine(Operation *op, ArrayRef<SampleOffset> operands, int64_t batch) {
  if (llvm::all_of(operands, [](SampleOffset x) { return x.step == 0; }))
    return SampleOffset{};
  if (isa<CompareOp>(op) && operands[0].step == operands[1].step)
    return SampleOffset{};
  if (isFloat(op->getResult(0)) || elementOf(op->getResult(0)).isInteger(1))
    return std::nullopt;
  if (isView(op) || isa<CastOp, GatherOp>(op))
    return isa<GatherOp>(op) && operands[1].step != 0 ? Offset() : operands[0];
  if (auto flat = dyn_cast<FlatIndexOp>(op))
    return offsetOfFlatIndex(flat, operands, batch);
  if (auto binary = dyn_cast<BinaryOp>(op))
    return offsetOfArithmetic(binary, operands[0], operands[1]);
  if (!isa<SelectOp, ConcatOp>(op))
    return std::nullopt;
  SampleOffset common = operands.back();
  for (SampleOffset choice : operands.drop_front(isa<SelectOp>(op) ? 1 : 0)) {
    if (choice.step != common.step)
      return std::nullopt;
    common.isOwnBlock &= choice.isOwnBlock;
  }
  return common;
}

} // namespace

Offset SampleOffsets::of(Value tensor, int64_t stride, int depth) {
  if (sizeOf(tensor) == 0 || uniformValue(tensor))
    return SampleOffset{};
  if (tensor.getDefiningOp<InputOp>())
    return strides.contains(tensor) ? SampleOffset{} : Offset();
  if (auto found = offsets.find({tensor, stride}); found != offsets.end())
    return found->second;
  if (isa<CustomGradientOp>(tensor.getDefiningOp()))
    return of(tensor.getDefiningOp()->getOperand(cast<OpResult>(tensor).getResultNumber()), stride,
              depth + 1);
  Offset offset = depth < kDeepest ? fromOperands(tensor.getDefiningOp(), stride, depth) : Offset();
  bool isSettled = offset && (offset->step == 0 || offset->isOwnBlock);
  if (!isSettled && !strides.contains(tensor) && known.of(tensor))
    offset = fromElements(tensor, stride);
  return offsets[{tensor, stride}] = offset;
}

Offset SampleOffsets::fromOperands(Operation *op, int64_t stride, int depth) {
  bool follows = isa<BroadcastOp>(op) &&
                 (sizeOf(op->getOperand(0)) == 1 || axisOfBatch(op->getResult(0), stride, batch));
  SmallVector<SampleOffset> operands(op->getNumOperands());
  for (auto [operand, offset] : llvm::zip_equal(op->getOpOperands(), operands))
    if (std::optional<int64_t> own = strideIn(operand, stride, depth)) {
      Offset found = of(operand.get(), *own, depth + 1);
      if (!found)
        return std::nullopt;
      offset = *found;
      follows = true;
    }
  if (asBlockLookup(op, stride, depth))
    operands.back() = {};
  return follows ? combine(op, operands, batch) : std::nullopt;
}

Offset SampleOffsets::fromElements(Value tensor, int64_t stride) {
  const KnownValues::Elements &elements = *known.of(tensor);
  if (stride == 0 || elements.size() % (stride * batch) != 0)
    return std::nullopt;
  auto difference = [&](size_t index) {
    return static_cast<int64_t>(static_cast<uint64_t>(elements[index].integer) -
                                static_cast<uint64_t>(elements[index - stride].integer));
  };
  SampleOffset offset{difference(stride), difference(stride) > 0};
  if (!llvm::isInt<48>(offset.step) || (offset.step != 0 && elementOf(tensor).isInteger(1)))
    return std::nullopt;
  for (auto [index, own] : llvm::enumerate(elements)) {
    if (index / stride % batch == 0)
      offset.isOwnBlock =
          offset.isOwnBlock && own.integer >= 0 && own.integer / offset.step % batch == 0;
    else if (difference(index) != offset.step ||
             std::bit_cast<uint32_t>(own.real) !=
                 std::bit_cast<uint32_t>(elements[index - stride].real))
      return std::nullopt;
  }
  return offset;
}

SmallVector<int64_t> SampleOffsets::possibleStrides(Value tensor) const {
  if (strides.contains(tensor))
    return {strides.at(tensor)};
  SmallVector<int64_t> possible;
  // An axis may go through the batch several times, as for each of a token's experts.
  constexpr int64_t kMostRounds = 16;
  for (int64_t rounds = 1; rounds <= kMostRounds; ++rounds)
    for (auto [axis, size] : llvm::enumerate(shapeOf(tensor)))
      if (size > 0 && size % (rounds * batch) == 0)
        possible.push_back(innerSize(tensor, axis) * (size / rounds / batch));
  return possible;
}

std::optional<BlockLookup> SampleOffsets::asBlockLookup(Operation *op, int64_t stride, int depth) {
  if (!isa<GatherOp, ScatterAddOp>(op))
    return std::nullopt;
  bool gathers = isa<GatherOp>(op);
  Value table = gathers ? op->getOperand(0) : op->getResult(0), indices = op->getOperand(1);
  int64_t axis = op->getAttrOfType<IntegerAttr>("axis").getInt(), width = innerSize(table, axis);
  if (width == 0 || stride == 0 || stride % width != 0)
    return std::nullopt;
  for (int64_t indexStride :
       gathers ? SmallVector<int64_t>{stride / width} : possibleStrides(indices)) {
    if (sizeOf(indices) % (indexStride * batch) != 0)
      continue;
    Offset offset = of(indices, indexStride, depth + 1);
    if (!offset || offset->step <= 0 || (!gathers && offset->step != stride / width))
      continue;
    int64_t blocks = offset->step * batch, entries = shapeOf(table)[axis];
    // Where the data may choose a place within the block, the program can check that it does.
    bool isCheckable = offset->step > 1 && entries == blocks && !known.of(indices);
    if (entries % blocks == 0 && (offset->isOwnBlock || isCheckable))
      return BlockLookup{indexStride, *offset};
  }
  return std::nullopt;
}

std::optional<int64_t> SampleOffsets::strideIn(OpOperand &operand, int64_t stride, int depth) {
  Operation *op = operand.getOwner();
  std::optional<BlockLookup> lookup = asBlockLookup(op, stride, depth);
  if (!lookup)
    return strideInOperand(operand, stride, batch);
  if (operand.getOperandNumber() == 1)
    return lookup->indexStride;
  if (auto gather = dyn_cast<GatherOp>(op))
    return lookup->offset.step * innerSize(operand.get(), gather.getAxis());
  return lookup->indexStride * (stride / lookup->offset.step);
}

} // namespace gpipe
