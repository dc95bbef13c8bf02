#include "Passes.h"
#include "Views/Layout.h"
#include "nn/Builder.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_FOLDSCALESPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// The passes over the weights that folding adds cost about as much as those over the result that
/// it saves, and the scaled weights are kept instead of that.
constexpr int64_t kLeastResultsPerWeight = 2;

bool isTrained(Value value) {
  auto weight = viewedTensor(value).getDefiningOp<WeightOp>();
  return weight && weight.getRole() == WeightRole::Trained;
}

/// Adds, subtracts or multiplies by one number a channel.
struct Link {
  BinaryOp op;
  Value vector;

  bool scales() { return op.getKind() == BinaryKind::Mul; }
};

/// The links that are all that happens to `value`, one after another.
SmallVector<Link> followLinks(Value value) {
  using enum BinaryKind;
  int64_t channels = shapeOf(value).back();
  SmallVector<Link> links;
  for (; value.hasOneUse(); value = value.user_begin()->getResult(0)) {
    if (isa<ReshapeOp>(*value.user_begin()))
      continue;
    auto op = dyn_cast<BinaryOp>(*value.user_begin());
    if (!op || !llvm::is_contained({Add, Sub, Mul}, op.getKind()) ||
        (op.getKind() == Sub && op.getLhs() != value))
      break;
    Value vector = findRepeatedRow(op.getLhs() == value ? op.getRhs() : op.getLhs(), channels);
    if (!vector)
      break;
    links.push_back({op, vector});
  }
  return links;
}

/// Whether the links, but for their scales, are a convolution's epilogue.
bool hideEpilogue(Operation *gemm, ArrayRef<Link> links) {
  auto convolution = dyn_cast<ConvOp>(gemm);
  if (!convolution || convolution.getGroups() > 1 || links.empty() || !links.back().op->hasOneUse())
    return false;
  auto relu = dyn_cast<UnaryOp>(*links.back().op->user_begin());
  return relu && relu.getKind() == UnaryKind::Relu &&
         llvm::any_of(links, [](Link link) { return link.scales(); }) &&
         !llvm::all_of(links, [](Link link) { return link.scales(); });
}

/// `gemm` multiplies its first operand by weights, of which `axis` has the result's channels.
void fold(Operation *gemm, int64_t axis, bool trains, bool hasEpilogues) {
  Value result = gemm->getResult(0), weights = gemm->getOperand(1);
  if (!viewedTensor(weights).getDefiningOp<WeightOp>() || sizeOf(result) == 0 ||
      sizeOf(result) < kLeastResultsPerWeight * sizeOf(weights))
    return;
  SmallVector<Link> links = followLinks(result);
  bool keepsLess = trains && isTrained(weights) && llvm::any_of(links, [](Link link) {
                     return link.scales() && isTrained(link.vector);
                   });
  if (!keepsLess && !(hasEpilogues && hideEpilogue(gemm, links)))
    return;

  BinaryOp last = links.back().op;
  nn::Builder b(last);
  b.location = gemm->getLoc();
  int64_t channels = shapeOf(result).back();
  Value scale, shift;
  for (Link link : links) {
    Value vector = b.reshape(link.vector, channels);
    if (link.op.getKind() == BinaryKind::Sub)
      vector = b.unary(UnaryKind::Neg, vector);
    if (link.scales()) {
      scale = scale ? b.mul(scale, vector) : vector;
      shift = shift ? b.mul(shift, vector) : shift;
    } else {
      shift = shift ? b.add(shift, vector) : vector;
    }
  }

  Shape alongAxis(rankOf(weights), 1);
  alongAxis[axis] = channels;
  Value scaledWeights = b.mul(weights, b.reshape(scale, alongAxis));
  gemm->moveBefore(last);
  gemm->setOperand(1, scaledWeights);
  auto places = llvm::map_to_vector(links, [](Link link) { return link.op.getLoc(); });
  b.location = b.builder.getFusedLoc(places);
  if (!shift)
    gemm->setLoc(b.builder.getFusedLoc({gemm->getLoc(), b.location}));
  last.replaceAllUsesWith(b.reshape(shift ? b.add(result, shift) : result, shapeOf(last)));
}

struct FoldScales : impl::FoldScalesPassBase<FoldScales> {
  using Base::Base;

  void runOnOperation() override {
    bool trains = getOperation().getSymName() == StringRef(names::kTrain);
    Block &body = *getOperation().getBody();
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(body)))
      if (isa<ConvOp>(op))
        fold(op, 0, trains, forEpilogues);
      else if (isa<MatmulOp>(op))
        fold(op, rankOf(op->getOperand(1)) - 1, trains, forEpilogues);
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
