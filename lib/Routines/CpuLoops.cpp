#include "Routines/CpuLoops.h"

#include "Routines/VectorLoops.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace gpipe {
namespace {

constexpr int64_t kLineBytes = 64;
/// Addresses this far apart fall into one set of the first-level cache.
constexpr int64_t kSetDistance = 4096;

class LoopCounter {
public:
  explicit LoopCounter(pipe::KernelOp kernel) : space(kernel.getSpace()), layout(kernel) {
    nn::Shape vectors(space);
    vectors[layout.vectorAxis] = llvm::divideCeilSigned(space[layout.vectorAxis], kLanes);
    auto rows = static_cast<double>(nn::product(ArrayRef(vectors).drop_back(kernel.getRowRank())));
    loops.items = static_cast<double>(nn::product(layout.items));
    size_t parallelRank = kernel.getParallelSpace().size();
    for (const RowPass &pass : planRowPasses(kernel)) {
      for (Operation *op : pass.once)
        count(op, rows, innermostLoop(ArrayRef(vectors).take_front(parallelRank)));
      for (Operation *op : pass.each) {
        count(op, static_cast<double>(nn::product(vectors)), innermostLoop(vectors));
        loops.laneReductions += layout.alongRow && isa<pipe::ReduceOp>(op) ? rows : 0;
      }
    }
  }

  CpuLoops loops;

private:
  /// The last axis that takes more than one turn.
  static std::optional<size_t> innermostLoop(ArrayRef<int64_t> turns) {
    for (size_t axis = turns.size(); axis-- > 0;)
      if (turns[axis] > 1)
        return axis;
    return std::nullopt;
  }

  static int64_t elementBytes(Operation *access) {
    Value buffer = access->getOperand(isa<pipe::LoadOp>(access) ? 0 : 1);
    return nn::bytesOf(cast<MemRefType>(buffer.getType()).getElementType());
  }

  void count(Operation *op, double times, std::optional<size_t> loopAxis) {
    if (isa<pipe::LoadOp, pipe::StoreOp>(op))
      countAccess(op, times, loopAxis);
    else if (isa<arith::DivFOp, math::SqrtOp>(op))
      loops.divisions += times;
    else if (isa<math::ExpOp, math::LogOp, math::TanhOp, math::ErfOp>(op))
      loops.polynomials += times;
    else if (isa<math::SinOp, math::CosOp, math::PowFOp, arith::RemFOp>(op))
      loops.libraryCalls += times;
    else if (!isa<arith::ConstantOp>(op))
      loops.operations += times;
  }

  void countAccess(Operation *op, double times, std::optional<size_t> loopAxis) {
    ArrayRef<int64_t> strides = pipe::accessOf(op).getStrides();
    int64_t width = elementBytes(op), lanes = std::min(space[layout.vectorAxis], kLanes);
    int64_t laneBytes = std::abs(strides[layout.vectorAxis]) * width;
    bool isLoad = isa<pipe::LoadOp>(op);
    // Widening takes two more instructions, and rounding eight.
    loops.operations += times * (width != 2 ? 1 : (isLoad ? 3 : 9));
    if (laneBytes > 0 && strides[layout.vectorAxis] != 1) {
      double filled = static_cast<double>(lanes) / kLanes;
      (isLoad ? loops.gathers : loops.scatters) += times * filled;
      loops.conflicts += laneBytes % kSetDistance == 0 ? times * filled : 0;
    }
    if (!loopAxis)
      return;
    int64_t turnBytes =
        *loopAxis == layout.vectorAxis ? laneBytes * kLanes : std::abs(strides[*loopAxis]) * width;
    if (turnBytes > std::max(kLineBytes, kLanes * width))
      loops.jumps += times * kLanes / static_cast<double>(layout.lanes);
  }

  ArrayRef<int64_t> space;
  VectorLoops layout;
};

} // namespace

CpuLoops countCpuLoops(pipe::KernelOp kernel) { return LoopCounter(kernel).loops; }

} // namespace gpipe
