#include "Passes.h"
#include "Views/Layout.h"
#include "nn/Builder.h"
#include "nn/Loops.h"

#include <map>

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_FORMFP8PASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// Which values feed a later GEMM of the forward pass, and which are gradients.
struct Roles {
  Roles(Block &body, const Loops &loops) {
    for (Operation &op : llvm::reverse(body))
      if ((isContraction(&op) && phaseOf(&op) == Phase::Forward) ||
          llvm::any_of(op.getResults(), [&](Value x) { return inner.contains(x); }))
        inner.insert_range(op.getOperands());
    for (Operation &op : body) {
      // A loss in chunks makes its gradients in the forward pass.
      bool startsGradient =
          isContraction(&op) &&
          (phaseOf(&op) != Phase::Forward || (loops.of(&op) && !inner.contains(op.getResult(0))));
      if (startsGradient ||
          llvm::any_of(op.getOperands(), [&](Value x) { return gradients.contains(x); }))
        gradients.insert_range(op.getResults());
    }
  }

  DenseSet<Value> inner, gradients;
};

/// A model's last GEMM keeps 16 bits, and so do thin ones, such as an adapter's.
bool gainsFromFp8(Operation *op, const Roles &roles) {
  constexpr int64_t kShortestSide = 32, kColumnUnit = 16;
  if (!isa<MatmulOp, LinearOp>(op) || !storageOf(op->getOperand(0)).isBF16())
    return false;
  ArrayRef<int64_t> shape = shapeOf(op->getResult(0));
  int64_t rows = shape.drop_back().back(), depth = shapeOf(op->getOperand(0)).back();
  return product(shape.drop_back(2)) == 1 && shape.back() % kColumnUnit == 0 &&
         std::min({rows, depth, shape.back()}) >= kShortestSide &&
         (phaseOf(op) == Phase::Forward ? roles.inner.contains(op->getResult(0))
                                        : roles.gradients.contains(op->getOperand(0)) !=
                                              roles.gradients.contains(op->getOperand(1)));
}

/// The earliest of these GEMMs in the forward pass, up to a sixteenth of its multiplications. All
/// later layers magnify their rounding, which makes it the larger part of the gradients' error.
DenseSet<Operation *> findEarliest(Block &body, const SetVector<Operation *> &gemms) {
  constexpr int64_t kShare = 16;
  // A value's depth is the most GEMMs on a path to it.
  DenseMap<Value, int> depths;
  std::map<int, SmallVector<Operation *>> byDepth;
  auto workOf = [](Operation *gemm) {
    return sizeOf(gemm->getResult(0)) * shapeOf(gemm->getOperand(0)).back();
  };
  int64_t total = 0;
  for (Operation &op : body) {
    int depth = 0;
    for (Value operand : op.getOperands())
      depth = std::max(depth, depths.lookup(operand));
    if (gemms.contains(&op) && phaseOf(&op) == Phase::Forward) {
      byDepth[depth++].push_back(&op);
      total += workOf(&op);
    }
    for (Value result : op.getResults())
      depths[result] = depth;
  }

  DenseSet<Operation *> earliest;
  int64_t room = total / kShare;
  for (ArrayRef<Operation *> level : llvm::make_second_range(byDepth)) {
    for (Operation *gemm : level)
      room -= workOf(gemm);
    if (room < 0)
      break;
    earliest.insert_range(level);
  }
  return earliest;
}

/// The largest magnitude of each matrix, found once for all its GEMMs.
class Magnitudes {
public:
  Value of(Value matrix, Operation *gemm) {
    Value tensor = viewedTensor(matrix);
    Value &largest = known[sizeOf(tensor) == sizeOf(matrix) ? tensor : matrix];
    if (!largest)
      largest = find(matrix, gemm);
    return largest;
  }

private:
  /// Row by row as it is stored, which the kernel that writes it can do on the way.
  static Value find(Value matrix, Operation *gemm) {
    Value tensor = viewedTensor(matrix);
    Operation *producer = tensor.getDefiningOp();
    bool isWhole = sizeOf(tensor) == sizeOf(matrix), joins = isWhole && isFusable(producer);
    nn::Builder b(joins ? producer : gemm);
    if (joins)
      b.builder.setInsertionPointAfter(producer);
    else if (phaseOf(producer) != Phase::WeightGradient)
      b.phase = std::min(b.phase, Phase::InputGradient);
    bool isTransposed = layoutOf(matrix).runs.back().stride != 1;
    int64_t length = shapeOf(matrix).drop_back(isTransposed ? 1 : 0).back();
    Value rows = isWhole        ? b.reshape(tensor, {sizeOf(tensor) / length, length})
                 : isTransposed ? b.swapLastAxes(matrix)
                                : matrix;
    Value each = b.reduceRows(Reduction::Max, b.unary(UnaryKind::Abs, rows));
    return b.reshape(b.reduceRows(Reduction::Max, b.reshape(each, sizeOf(each))), {});
  }

  DenseMap<Value, Value> known;
};

struct FormFp8 : impl::FormFp8PassBase<FormFp8> {
  void runOnOperation() override {
    // A step of generation is bound by reading the weights, which rounding them would only repeat.
    if (kGeneration.isOn(getOperation()))
      return;
    Block &body = *getOperation().getBody();
    Loops loops(body);
    Roles roles(body, loops);
    SetVector<Operation *> gaining;
    for (Operation &op : body)
      if (!loops.of(&op) && gainsFromFp8(&op, roles))
        gaining.insert(&op);
    DenseSet<Operation *> earliest = findEarliest(body, gaining);
    gaining.remove_if([&](Operation *op) { return earliest.contains(op); });

    SmallVector<std::tuple<Operation *, bool, bool>> gemms;
    for (Operation *op : gaining) {
      auto isGradient = [&](int operand) {
        return phaseOf(op) != Phase::Forward && roles.gradients.contains(op->getOperand(operand));
      };
      gemms.emplace_back(op, isGradient(0), isGradient(1));
    }

    Magnitudes largest;
    for (auto [op, lhsIsGradient, rhsIsGradient] : gemms) {
      auto linear = dyn_cast<LinearOp>(op);
      Value lhs = op->getOperand(0), rhs = op->getOperand(1);
      Value lhsLargest = largest.of(lhs, op), rhsLargest = largest.of(rhs, op);
      auto rounded = nn::Builder(op).create<Fp8LinearOp>(
          op->getResult(0).getType(), lhs, rhs, linear ? linear.getBias() : Value(), lhsLargest,
          rhsLargest, linear ? linear.getActivation() : Activation::None, lhsIsGradient,
          rhsIsGradient);
      kStorage.copy(op, rounded);
      op->replaceAllUsesWith(rounded);
    }
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
