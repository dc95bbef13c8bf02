#include "Passes.h"
#include "Views/Layout.h"
#include "nn/Builder.h"
#include "nn/Loops.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_SPLITCOLUMNSUMSPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// Whether `reduce` adds up the rows of a whole tensor, as that lies in memory.
bool sumsColumns(ReduceOp reduce) {
  Value input = reduce.getInput();
  if (reduce.getKind() != Reduction::Sum || !isFloat(input) || !hasLayout(input) ||
      sizeOf(input) != sizeOf(viewedTensor(input)))
    return false;
  Layout layout = layoutOf(input);
  std::optional<SmallVector<Runs>> axes = layout.splitInto(shapeOf(input));
  if (!axes)
    return false;
  Runs rows, columns;
  for (auto [runs, size] : llvm::zip_equal(*axes, shapeOf(reduce)))
    (size > 1 ? columns : rows).append(runs);
  llvm::stable_sort(rows, [](Run a, Run b) { return a.stride > b.stride; });
  return Layout::join(layout.offset, {rows, columns}) == Layout::contiguous(sizeOf(input));
}

/// Collects the ops of the weight gradient that lead to `value`. They can run with the input
/// gradient if all are elementwise.
bool findWeightGradientOps(Value value, llvm::SetVector<Operation *> &ops) {
  Operation *op = value.getDefiningOp();
  if (isSource(op) || (!isView(op) && phaseOf(op) != Phase::WeightGradient) || !ops.insert(op))
    return true;
  return (isView(op) || isElementwise(op)) &&
         llvm::all_of(op->getOperands(), [&](Value x) { return findWeightGradientOps(x, ops); });
}

/// Enough threads to fill a large GPU, each with several rows, and a block for each row of a norm.
int64_t partsFor(int64_t rows, int64_t columns) {
  constexpr int64_t kSums = 1 << 19, kFewestRows = 8, kEnoughBlocks = 256;
  int64_t parts = std::max(kSums / columns, columns <= cuda::kLongestHeldRow ? kEnoughBlocks : 0);
  return std::max<int64_t>(std::min(parts, rows / kFewestRows) / cuda::kWarpThreads, 1) *
         cuda::kWarpThreads;
}

void split(ReduceOp reduce) {
  llvm::SetVector<Operation *> early;
  if (!findWeightGradientOps(reduce.getInput(), early))
    return;
  for (Operation *op : early)
    if (phaseOf(op) == Phase::WeightGradient)
      setPhase(op, Phase::InputGradient);
  Value tensor = viewedTensor(reduce.getInput());
  int64_t columns = sizeOf(reduce), rows = sizeOf(tensor) / columns;
  nn::Builder b(reduce);
  b.phase = std::min(b.phase, Phase::InputGradient);
  Value parts = b.make<PartialSumsOp>(typeOf(tensor).clone({partsFor(rows, columns), columns}),
                                      b.reshape(tensor, {rows, columns}));
  b.phase = phaseOf(reduce);
  reduce.replaceAllUsesWith(b.reshape(b.reduce(Reduction::Sum, parts, 0), shapeOf(reduce)));
}

struct SplitColumnSums : impl::SplitColumnSumsPassBase<SplitColumnSums> {
  using Base::Base;

  void runOnOperation() override {
    constexpr int64_t kFewestColumns = 16, kFewestRows = 2 * cuda::kWarpThreads;
    Block &body = *getOperation().getBody();
    Loops loops(body);
    for (auto reduce : llvm::to_vector(body.getOps<ReduceOp>())) {
      int64_t elements = sizeOf(reduce.getInput()), columns = sizeOf(reduce);
      if (elements >= fewestElements && columns >= kFewestColumns &&
          elements / columns >= kFewestRows && phaseOf(reduce) != Phase::Update &&
          !loops.of(reduce.getOperation()) && sumsColumns(reduce))
        split(reduce);
    }
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
