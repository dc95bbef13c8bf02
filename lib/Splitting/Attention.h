// Splits attention by sample, by head, or by query.

#pragma once

#include "Splitting/Resharder.h"
#include "Splitting/Strategy.h"

namespace gpipe {

/// As `StrategyFinder::with`. A split by head leaves each rank whole sequences, so the ranks of the
/// context axis have equal work under any mask.
llvm::SmallVector<Strategy, 1> splitAttention(nn::AttentionOp op, int slot, Distribution split,
                                              const RankAxis &axis);

/// A rank's part of the result.
mlir::Value buildAttention(Resharder &ranks, nn::AttentionOp op, const Strategy &strategy,
                           llvm::SmallVector<mlir::Value> operands);

} // namespace gpipe
