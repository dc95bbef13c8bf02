// The kinds of `nn` op that passes tell apart.

#pragma once

#include "mlir/IR/OpDefinition.h"

namespace gpipe::nn::traits {

mlir::LogicalResult verifyOnlyDeclaredAttributes(mlir::Operation *op);

/// MLIR would keep a misspelt attribute, and nothing would read it.
template <typename Op>
struct OnlyDeclaredAttributes : mlir::OpTrait::TraitBase<Op, OnlyDeclaredAttributes> {
  static mlir::LogicalResult verifyTrait(mlir::Operation *op) {
    return verifyOnlyDeclaredAttributes(op);
  }
};

/// It has no operands.
template <typename Op>
struct Source : mlir::OpTrait::TraitBase<Op, Source> {};

/// It becomes strides over its operand's memory, and copies nothing.
template <typename Op>
struct View : mlir::OpTrait::TraitBase<Op, View> {};

/// Each element of the result follows from the same element of each operand.
template <typename Op>
struct Elementwise : mlir::OpTrait::TraitBase<Op, Elementwise> {};

/// It can be part of a generated kernel.
template <typename Op>
struct Fusable : mlir::OpTrait::TraitBase<Op, Fusable> {};

/// It becomes a call into the target's libraries.
template <typename Op>
struct LibraryCall : mlir::OpTrait::TraitBase<Op, LibraryCall> {};

/// A library call that sums over products, and so gains from tensor cores.
template <typename Op>
struct Contraction : mlir::OpTrait::TraitBase<Op, Contraction> {};

/// It computes one thing in training and another in evaluation, until `--nn-lower-modes`.
template <typename Op>
struct DependsOnMode : mlir::OpTrait::TraitBase<Op, DependsOnMode> {};

} // namespace gpipe::nn::traits
