// Questions about collectives, and about the weights that ranks divide.

#pragma once

#include "nn/NN.h"

#include "gpipe/contract.h"

namespace gpipe::nn {

inline gpipe_group forRuntime(Group group) { return static_cast<gpipe_group>(group); }
inline gpipe_collective_kind forRuntime(CollectiveKind kind) {
  return static_cast<gpipe_collective_kind>(kind);
}

inline bool involvesOthers(CollectiveKind kind) { return gpipe::involvesOthers(forRuntime(kind)); }
inline bool takesAllParts(CollectiveKind kind) { return gpipe::takesAllParts(forRuntime(kind)); }
inline bool givesAllParts(CollectiveKind kind) { return gpipe::givesAllParts(forRuntime(kind)); }

/// Null unless `value` is the result of a collective of this kind, or a view of that.
CollectiveOp collectiveBehind(mlir::Value value, CollectiveKind kind);

/// Of an op that may have `kHolding`: its share that the ranks of `group` divide, or null.
ShareAttr shareOf(mlir::Operation *op, Group group);

/// Of such an op: the ranks that would have the same part of its weight, unless they shard it.
inline Group copiesOf(mlir::Operation *op) {
  return shareOf(op, Group::Expert) ? Group::ExpertData : Group::Data;
}
inline bool holdsCopies(Group group) { return group == Group::Data || group == Group::ExpertData; }

/// The shape of the stored tensor of which such an op has `held`.
llvm::ArrayRef<int64_t> wholeShapeOf(mlir::Operation *op, llvm::ArrayRef<int64_t> held);

/// The number of the packing, if `op` is an input with an element for each of its rows.
std::optional<int> packingWithRows(mlir::Operation *op);

/// A weight of `shape` that is `share` of what `weight` holds.
WeightOp createShare(mlir::OpBuilder &builder, WeightOp weight, llvm::ArrayRef<int64_t> shape,
                     ShareAttr share);

} // namespace gpipe::nn
