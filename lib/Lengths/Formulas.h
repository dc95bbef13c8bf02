// Turns a model's own conditions on its data into formulas, which the runtime evaluates on the
// host.

#pragma once

#include "Lengths/TokenStrides.h"

namespace gpipe {

// These are null unless the value at a token follows from that sample's data and the position
// alone.

/// Where `tensor` is not zero, or with `isZero` where it is.
nn::PositionsAttr formulaOfCondition(mlir::Value tensor, TokenStrides strides, int64_t samples,
                                     bool isZero = false);
/// The row of attention's mask for the keys inside its structure. With `onDiagonal`, it also hides
/// each key that is outside the structure of the query at its own position.
nn::PositionsAttr formulaOfMask(nn::AttentionOp attention, bool onDiagonal = false);
/// The position that `gather` takes from each sample, in a table of [samples * positions, ...].
nn::PositionsAttr formulaOfLookup(nn::GatherOp gather, int64_t samples);

nn::PositionsAttr constantFormula(mlir::MLIRContext *context, int64_t length, double value);
nn::PositionsAttr formulaOfPosition(mlir::MLIRContext *context, int64_t length, int64_t position);
/// Of two conditions of one length.
nn::PositionsAttr conjunctionOf(nn::PositionsAttr x, nn::PositionsAttr y);

bool readsData(nn::PositionsAttr positions);

} // namespace gpipe
