// Splits a convolution or a pool along an axis of the image.

#pragma once

#include "Splitting/Resharder.h"
#include "Splitting/Strategy.h"

namespace gpipe {

/// Nothing for another op or axis, or if a window reaches beyond a rank's neighbours.
std::optional<Strategy> splitWindow(mlir::Operation *op, int slot, int64_t along,
                                    const RankAxis &axis);

/// The elements that a rank gets from its neighbours.
int64_t haloElements(mlir::Operation *op, const Strategy &strategy, const RankAxis &axis);

/// A rank's part of the result. The operands' padding must be zeros.
mlir::Value buildWindow(Resharder &ranks, mlir::Operation *op, const Strategy &strategy,
                        llvm::SmallVector<mlir::Value> operands);

} // namespace gpipe
