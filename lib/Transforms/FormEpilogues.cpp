#include "Passes.h"
#include "Views/Layout.h"
#include "nn/Builder.h"
#include "nn/Numbers.h"

#include "llvm/ADT/SetVector.h"

#include <cmath>
#include <numbers>

using namespace mlir;

namespace gpipe {

#define GEN_PASS_DEF_FORMEPILOGUESPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// `value` under its last shape, if it is only reshaped.
Value afterReshapes(Value value) {
  while (value.hasOneUse() && isa<ReshapeOp>(*value.user_begin()))
    value = value.user_begin()->getResult(0);
  return value;
}

/// The ops that compute from `x` and scalars by sums, products and tanh, in order.
SmallVector<Operation *> smoothFunctionsOf(Value x) {
  constexpr size_t kMostOps = 16;
  llvm::SetVector<Operation *> found;
  auto isKnown = [&](Value operand) {
    return operand == x || uniformValue(operand) || found.contains(operand.getDefiningOp());
  };
  for (size_t next = 0; next <= found.size() && found.size() < kMostOps; ++next)
    for (Operation *user : (next == 0 ? x : found[next - 1]->getResult(0)).getUsers()) {
      auto unary = dyn_cast<UnaryOp>(user);
      auto binary = dyn_cast<BinaryOp>(user);
      bool smooth =
          (unary && unary.getKind() == UnaryKind::Tanh) ||
          (binary && llvm::is_contained({BinaryKind::Add, BinaryKind::Mul}, binary.getKind()));
      if (smooth && llvm::all_of(user->getOperands(), isKnown))
        found.insert(user);
    }
  return found.takeVector();
}

/// Exporters spell GELU in many orders. So few smooth ops that agree with it all over are it.
bool computeGelu(ArrayRef<Operation *> ops, Value x) {
  return llvm::all_of(llvm::seq(-40, 41), [&](int step) {
    double at = step * std::abs(step) / 100.0;
    DenseMap<Value, Number> values{{x, {0, static_cast<float>(at)}}};
    auto read = [&](Value operand) {
      std::optional<double> uniform = uniformValue(operand);
      return uniform ? Number{0, static_cast<float>(*uniform)} : values.at(operand);
    };
    Number last;
    for (Operation *op : ops) {
      auto binary = dyn_cast<BinaryOp>(op);
      last = binary ? evaluate(binary.getKind(), read(binary.getLhs()), read(binary.getRhs()))
                    : evaluate(UnaryKind::Tanh, read(op->getOperand(0)));
      values[op->getResult(0)] = last;
    }
    double inner = std::sqrt(2 / std::numbers::pi) * (at + 0.044715 * at * at * at);
    return std::abs(last.real - at * (1 + std::tanh(inner)) / 2) <= 1e-6 * std::abs(at);
  });
}

/// The activation that is all that happens to `x`, and its ops. A ReLU is left to a kernel, since
/// cuBLASLt's turns NaN into 0.
std::pair<Activation, SmallVector<Operation *>> findActivation(Value x) {
  SmallVector<Operation *> ops = smoothFunctionsOf(x);
  auto staysInside = [&](Value value) {
    return llvm::all_of(value.getUsers(),
                        [&](Operation *user) { return llvm::is_contained(ops, user); });
  };
  if (!ops.empty() && staysInside(x) &&
      llvm::all_of(ArrayRef(ops).drop_back(),
                   [&](Operation *op) { return staysInside(op->getResult(0)); }) &&
      computeGelu(ops, x))
    return {Activation::Gelu, ops};
  return {Activation::None, {}};
}

/// A contraction, and the ops after it that it takes in.
struct Epilogue {
  /// It starts with the bias, if adding that is all that happens to the result.
  explicit Epilogue(Operation *contraction)
      : ops{contraction}, columns(shapeOf(contraction->getResult(0)).back()) {
    Value x = end();
    auto add = x.hasOneUse() ? dyn_cast<BinaryOp>(*x.user_begin()) : nullptr;
    if (add && add.getKind() == BinaryKind::Add)
      row = findRepeatedRow(add.getLhs() == x ? add.getRhs() : add.getLhs(), columns);
    if (row)
      ops.push_back(add);
  }

  Value end() const { return afterReshapes(ops.back()->getResult(0)); }

  template <typename Op, typename Parameter>
  void replaceBy(Parameter parameter) const {
    if (ops.size() == 1 || phaseOf(ops.back()) != Phase::Forward)
      return;
    nn::Builder b(ops.back());
    b.location =
        b.builder.getFusedLoc(llvm::map_to_vector(ops, [](auto *op) { return op->getLoc(); }));
    Operation *first = ops.front();
    Value fused = b.make<Op>(first->getResult(0).getType(), first->getOperand(0),
                             first->getOperand(1), row ? b.reshape(row, columns) : row, parameter);
    Value result = ops.back()->getResult(0);
    result.replaceAllUsesWith(b.reshape(fused, shapeOf(result)));
  }

  SmallVector<Operation *> ops;
  int64_t columns;
  Value row;
};

void formEpilogue(MatmulOp product) {
  Epilogue epilogue(product);
  auto [activation, ops] = findActivation(epilogue.end());
  epilogue.ops.append(ops);
  epilogue.replaceBy<LinearOp>(activation);
}

/// A bias alone would leave the kernel after it, and so save nothing.
void formEpilogue(ConvOp convolution) {
  Epilogue epilogue(convolution);
  Value x = epilogue.end();
  auto relu = x.hasOneUse() ? dyn_cast<UnaryOp>(*x.user_begin()) : nullptr;
  if (!epilogue.row || !relu || relu.getKind() != UnaryKind::Relu)
    return;
  epilogue.ops.push_back(relu);
  epilogue.replaceBy<ConvReluOp>(convolution.getWindow());
}

struct FormEpilogues : impl::FormEpiloguesPassBase<FormEpilogues> {
  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    for (auto product : body.getOps<MatmulOp>())
      if (phaseOf(product) == Phase::Forward && isFloat(product))
        formEpilogue(product);
    for (auto convolution : body.getOps<ConvOp>())
      if (phaseOf(convolution) == Phase::Forward && convolution.getGroups() == 1)
        formEpilogue(convolution);
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
