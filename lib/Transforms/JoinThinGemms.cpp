#include "Autodiff/Autodiff.h"
#include "Passes.h"
#include "Siblings.h"
#include "Views/Layout.h"
#include "nn/Builder.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_JOINTHINGEMMSPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

WeightOp weightOf(Operation *gemm) {
  return viewedTensor(gemm->getOperand(1)).getDefiningOp<WeightOp>();
}

/// The input is read once forward and once back, and its gradient is written and added once. The
/// price is a copy of the matrices, of their gradients, and of the result's gradient.
bool savesBytes(const Siblings &gemms) {
  constexpr int64_t kOfInput = 8, kOfMatrix = 18, kOfResult = 4;
  int64_t saved = -kOfInput * sizeOf(gemms.front()->getOperand(0));
  for (Operation *gemm : gemms)
    saved += kOfInput * sizeOf(gemm->getOperand(0)) - kOfMatrix * sizeOf(gemm->getOperand(1)) -
             kOfResult * sizeOf(gemm->getResult(0));
  return saved > 0;
}

void joinCopies(const Siblings &gemms) {
  nn::Builder b(gemms.front());
  b.location = locationOf(gemms);
  // Side by side as the first is stored, so that the copy transposes nothing.
  Value first = gemms.front()->getOperand(1);
  bool isTransposed = hasLayout(first) && layoutOf(first) != Layout::contiguous(sizeOf(first));
  auto oriented = [&](Value matrix) { return isTransposed ? b.swapLastAxes(matrix) : matrix; };
  SmallVector<Value> matrices;
  for (Operation *gemm : gemms) {
    WeightOp weight = weightOf(gemm);
    if (gemms.front()->isBeforeInBlock(weight))
      weight->moveBefore(gemms.front());
    matrices.push_back(oriented(b.viewLike(gemm->getOperand(1), weight)));
  }
  Value matrix = oriented(b.concat(matrices, isTransposed ? 0 : 1));
  replaceByColumns(gemms, b.matmul(gemms.front()->getOperand(0), matrix));
}

struct JoinThinGemms : impl::JoinThinGemmsPassBase<JoinThinGemms> {
  using Base::Base;

  void runOnOperation() override {
    if (getOperation().getSymName() != StringRef(names::kTrain))
      return;
    auto isThin = [&](Operation *gemm) {
      Value matrix = gemm->getOperand(1);
      WeightOp weight = weightOf(gemm);
      return isa<MatmulOp>(gemm) && weight && weight.getRole() == WeightRole::Trained &&
             sizeOf(matrix) < intensity * (shapeOf(matrix)[0] + shapeOf(matrix)[1]);
    };
    Block &body = *getOperation().getBody();
    std::vector<Siblings> groups = findSiblings(body, leastParts, isThin);
    if (llvm::none_of(groups, savesBytes))
      return;
    // Joined, a weight without a gradient would get one of zeros, and decay.
    FailureOr<DenseSet<StringAttr>> learning = findWeightsWithGradients(getOperation());
    if (failed(learning))
      return signalPassFailure();
    for (Siblings &gemms : groups) {
      llvm::erase_if(gemms, [&](Operation *gemm) {
        return !learning->contains(weightOf(gemm).getNameAttr());
      });
      if (gemms.size() > 1 && savesBytes(gemms))
        joinCopies(gemms);
    }
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
