// Registers the `nn` dialect, and reads and writes the tags on its ops.

#include "nn/Loops.h"
#include "nn/NN.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include "nn/Dialect.cpp.inc"
#include "nn/Enums.cpp.inc"
#include "nn/Interfaces.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "nn/Attributes.cpp.inc"
#define GET_OP_CLASSES
#include "nn/Ops.cpp.inc"

using namespace mlir;

namespace gpipe::nn {

void NNDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "nn/Attributes.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "nn/Ops.cpp.inc"
      >();
}

Operation *NNDialect::materializeConstant(OpBuilder &builder, Attribute value, Type type,
                                          Location loc) {
  return builder.create<ConstantOp>(loc, type, cast<ElementsAttr>(value));
}

Type withBooleanElements(Type tensor) {
  auto shaped = dyn_cast<ShapedType>(tensor);
  return shaped ? shaped.clone(IntegerType::get(tensor.getContext(), 1)) : tensor;
}

Value viewedTensor(Value value) {
  while (isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

SmallVector<OpOperand *> readersOf(Value tensor) {
  SmallVector<OpOperand *> readers;
  for (SmallVector<Value> views{tensor}; !views.empty();)
    for (OpOperand &use : views.pop_back_val().getUses()) {
      if (isView(use.getOwner()))
        views.push_back(use.getOwner()->getResult(0));
      else
        readers.push_back(&use);
    }
  return readers;
}

SmallVector<Operation *> modeDependentOps(ModelOp model) {
  return llvm::filter_to_vector(llvm::make_pointer_range(*model.getBody()), dependsOnMode);
}

void setSampleStride(Operation *op, int64_t stride) {
  if (auto dropout = dyn_cast<DropoutOp>(op))
    dropout.setSampleStride(stride);
  else if (auto noise = dyn_cast<NoiseOp>(op))
    noise.setSampleStride(stride);
  else
    cast<BatchNormOp>(op).setSampleStride(stride);
}

OutputOp findOutput(ModelOp model, StringRef name) {
  for (auto output : model.getOps<OutputOp>())
    if (output.getName() == name)
      return output;
  return {};
}

Phase phaseOf(Operation *op) {
  auto tag = kPhase.of(op);
  return tag ? symbolizePhase(tag).value() : Phase::Forward;
}

void setPhase(Operation *op, Phase phase) {
  if (phase == Phase::Forward)
    kPhase.removeFrom(op);
  else
    kPhase.set(op, StringAttr::get(op->getContext(), stringifyPhase(phase)));
}

std::optional<int64_t> originOf(Operation *op) {
  if (auto tag = kOrigin.of(op))
    return tag.getInt();
  return std::nullopt;
}

void setOrigin(Operation *op, int64_t origin) {
  kOrigin.set(op, mlir::Builder(op->getContext()).getI64IntegerAttr(origin));
}

Type storageOf(Value value) {
  Value tensor = viewedTensor(value);
  Operation *op = tensor.getDefiningOp();
  auto tag = op ? kStorage.of(op) : nullptr;
  auto attention = dyn_cast_if_present<AttentionOp>(op);
  auto gradient = dyn_cast_if_present<AttentionGradOp>(op);
  if (!tag || isa<FloatType>(tag.getValue()) != isFloat(tensor) ||
      (attention && tensor == attention.getStatistics()) ||
      (gradient && tensor == gradient.getBiasGradient()))
    return elementOf(tensor);
  return tag.getValue();
}

void setStorage(Operation *op, Type element) {
  if (element.isF32() || element.isSignlessInteger())
    kStorage.removeFrom(op);
  else
    kStorage.set(op, TypeAttr::get(element));
}

SmallVector<StringRef> nodeNames(Location location) {
  SmallVector<StringRef> names;
  location->walk([&](Location part) {
    if (auto named = dyn_cast<NameLoc>(part))
      names.push_back(named.getName());
    return WalkResult::advance();
  });
  return names;
}

void eraseGradientRules(Block &block) {
  for (Operation &op : block)
    if (isa<DetachOp, CustomGradientOp>(op))
      op.replaceAllUsesWith(op.getOperands().take_front(op.getNumResults()));
  eraseDeadOps(block);
}

/// An `advance` looks as if it had an effect, since only later steps read what it gives.
static void eraseDeadLoops(Block &block) {
  DenseSet<Operation *> needed;
  SmallVector<Operation *> unvisited;
  auto need = [&](Operation *op) {
    if (op && needed.insert(op).second)
      unvisited.push_back(op);
  };
  for (Operation &op : block)
    if (!isa<AdvanceOp>(op) && !wouldOpBeTriviallyDead(&op))
      need(&op);
  while (!unvisited.empty()) {
    Operation *op = unvisited.pop_back_val();
    for (Value operand : op->getOperands())
      need(operand.getDefiningOp());
    if (auto carry = dyn_cast<CarryOp>(op))
      need(advanceOf(carry));
  }
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (!needed.contains(&op))
      op.erase();
}

void eraseDeadOps(Block &block) {
  bool hasCarries = false;
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block))) {
    hasCarries |= isa<AdvanceOp>(op);
    if (isOpTriviallyDead(&op))
      op.erase();
  }
  if (hasCarries)
    eraseDeadLoops(block);
}

} // namespace gpipe::nn
