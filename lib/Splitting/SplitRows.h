// Ops over a row, or a table's entries, that the ranks divide.

#pragma once

#include "Splitting/Resharder.h"
#include "Splitting/Strategy.h"

namespace gpipe {

/// What a rank has of the result, for the methods `Rows` and `Entries`.
mlir::Value buildAcrossRanks(Resharder &ranks, mlir::Operation *op, const Strategy &strategy,
                             mlir::ValueRange operands, bool trains);

/// `indices` from 0 on. One that is out of range is an error at run time, as in the whole lookup.
mlir::Value checkedIndices(nn::Builder &b, nn::GatherOp lookup, mlir::Value indices);

/// `entries` of a lookup, where its index `isOwn`, and zeros elsewhere.
mlir::Value keepOwnEntries(nn::Builder &b, nn::GatherOp lookup, mlir::Value entries,
                           mlir::Value isOwn);

} // namespace gpipe
