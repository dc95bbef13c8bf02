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

/// The number of the packing, if `op` is an input with an element for each of its rows.
std::optional<int> packingWithRows(mlir::Operation *op);

/// Notes on `part` that it is `share` of what `weight` holds.
void noteShare(WeightOp part, WeightOp weight, ShareAttr share);

} // namespace gpipe::nn
