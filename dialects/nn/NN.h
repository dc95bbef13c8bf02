// The `nn` dialect: tensor primitives with static shapes.

#pragma once

#include "gpipe/contract.h"
#include "nn/Annotations.h"
#include "nn/DimensionRule.h"
#include "nn/Traits.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace gpipe::nn {
class Builder;
mlir::Type withBooleanElements(mlir::Type tensor);
} // namespace gpipe::nn

#include "nn/Dialect.h.inc"
#include "nn/Enums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "nn/Attributes.h.inc"
#include "nn/Interfaces.h.inc"
#define GET_OP_CLASSES
#include "nn/Ops.h.inc"

namespace gpipe::nn {

using Shape = llvm::SmallVector<int64_t>;

/// On a weight of which a rank has only a part, on its global, and on what accumulates its
/// gradient.
inline constexpr Annotation<HoldingAttr> kHolding{"nn.holding"};

/// On a weight that `--nn-encode-weights` replaces. Until then, it is an ordinary frozen one.
inline constexpr Annotation<EncodingAttr> kEncoding{"nn.encoding"};

/// On a model that generates, and on its program.
inline constexpr Annotation<GenerationAttr> kGeneration{"nn.generation"};

/// Whether a file of weights has the tensors in this role.
inline bool isInWeightsFile(WeightRole role) {
  return role != WeightRole::OptimizerState && role != WeightRole::Cache;
}

/// A loss of this name, followed by an output's, is one that the model computes.
inline constexpr llvm::StringLiteral kOutputLoss = "output:";
/// A loss of this name is the first output of the model `kLossModel`.
inline constexpr llvm::StringLiteral kGraphLoss = "graph", kLossModel = "loss";

inline mlir::RankedTensorType typeOf(mlir::Value tensor) {
  return llvm::cast<mlir::RankedTensorType>(tensor.getType());
}
inline llvm::ArrayRef<int64_t> shapeOf(mlir::Value tensor) { return typeOf(tensor).getShape(); }
inline int64_t rankOf(mlir::Value tensor) { return typeOf(tensor).getRank(); }
inline int64_t sizeOf(mlir::Value tensor) { return typeOf(tensor).getNumElements(); }
inline mlir::Type elementOf(mlir::Value tensor) { return typeOf(tensor).getElementType(); }
inline bool isFloat(mlir::Value tensor) { return llvm::isa<mlir::FloatType>(elementOf(tensor)); }

/// The bytes that an element takes in memory, where a boolean takes one.
inline int64_t bytesOf(mlir::Type element) { return (element.getIntOrFloatBitWidth() + 7) / 8; }
inline int64_t bytesOf(mlir::Value tensor) { return sizeOf(tensor) * bytesOf(elementOf(tensor)); }

inline int64_t product(llvm::ArrayRef<int64_t> sizes) {
  return mlir::ShapedType::getNumElements(sizes);
}

/// The number of elements for each position on `axis`.
inline int64_t innerSize(mlir::Value tensor, int64_t axis) {
  return product(shapeOf(tensor).drop_front(axis + 1));
}

/// The axes from `first` up to, and without, `end`.
inline Shape axisRange(int64_t first, int64_t end) {
  return llvm::to_vector(llvm::seq(first, end));
}

// These take null too.
inline bool isSource(mlir::Operation *op) { return op && op->hasTrait<traits::Source>(); }
inline bool isView(mlir::Operation *op) { return op && op->hasTrait<traits::View>(); }
inline bool isElementwise(mlir::Operation *op) { return op && op->hasTrait<traits::Elementwise>(); }
inline bool isFusable(mlir::Operation *op) { return op && op->hasTrait<traits::Fusable>(); }
inline bool isLibraryCall(mlir::Operation *op) { return op && op->hasTrait<traits::LibraryCall>(); }
inline bool isContraction(mlir::Operation *op) { return op && op->hasTrait<traits::Contraction>(); }
inline bool isRouted(mlir::Operation *op) {
  return llvm::isa_and_present<RoutedMatmulOp, RoutedOuterOp>(op);
}
/// Whether its result is a sum, which starts at zero and which each of its runs adds to.
inline bool addsInPlace(mlir::Operation *op) {
  return llvm::isa_and_present<AccumulateOp, TotalOp>(op);
}
inline bool dependsOnMode(mlir::Operation *op) {
  return op && op->hasTrait<traits::DependsOnMode>();
}

inline DimensionRule dimensionRuleOf(mlir::Operation *op) {
  return llvm::cast<HasDimensionRule>(op).getDimensionRule();
}

/// The dropouts, noises and batch normalisations, in the model's order.
llvm::SmallVector<mlir::Operation *> modeDependentOps(ModelOp model);
/// For one of those.
void setSampleStride(mlir::Operation *op, int64_t stride);

/// The tensor whose memory `value` views, which is `value` itself unless it is a view.
mlir::Value viewedTensor(mlir::Value value);

/// The operands that read `tensor`, directly or through views, of ops that are not views.
llvm::SmallVector<mlir::OpOperand *> readersOf(mlir::Value tensor);

/// The part of a step that an op belongs to. Untagged ops are forward.
Phase phaseOf(mlir::Operation *op);
void setPhase(mlir::Operation *op, Phase phase);

/// The number of the forward op that an op is, or is derived from. The planner keeps ops of one
/// origin together.
std::optional<int64_t> originOf(mlir::Operation *op);
void setOrigin(mlir::Operation *op, int64_t origin);

/// The type of the elements in memory, if `value`, or the tensor that it views, ever gets there. A
/// float is rounded to it when it is stored, and not while it stays inside one kernel.
mlir::Type storageOf(mlir::Value value);
/// A float type applies to each float result of `op` but attention's statistics, and its bias's
/// gradient. An integer type, of 8 bits, applies to integers that it can hold.
void setStorage(mlir::Operation *op, mlir::Type element);
/// The type of `tensor` as a buffer.
inline mlir::RankedTensorType storedTypeOf(mlir::Value tensor) {
  return typeOf(tensor).clone(storageOf(tensor));
}

/// Null if the model has no output of that name.
OutputOp findOutput(ModelOp model, llvm::StringRef name);

/// The names of the model's nodes that `location` stands for.
llvm::SmallVector<llvm::StringRef> nodeNames(mlir::Location location);

/// Replaces each op that only redirects gradients by its values, and erases what is then dead.
void eraseGradientRules(mlir::Block &block);

/// Erases every op of `block` that nothing with an effect needs. An `advance` goes with its carry.
void eraseDeadOps(mlir::Block &block);

} // namespace gpipe::nn
