// Finds GEMMs that share their left operand, as those of queries, keys and values do.

#pragma once

#include "nn/NN.h"

namespace gpipe {

using Siblings = llvm::SmallVector<mlir::Operation *, 3>;

/// Groups of two or more, in their order, among the GEMMs of one matrix that are `suitable`. Those
/// that lie far apart stay so, since one launch for them would hold its result across layers. No
/// cut divides a launch, so a group has at most one of `parts` parts of the model's GEMMs and
/// weights.
std::vector<Siblings> findSiblings(mlir::Block &body, int64_t parts,
                                   llvm::function_ref<bool(mlir::Operation *)> suitable);

/// Gives the siblings' readers their columns of `joined`.
void replaceByColumns(const Siblings &siblings, mlir::Value joined);

/// Where an op for all of them, and for the views of their matrices, stands in the model.
mlir::Location locationOf(const Siblings &siblings);

} // namespace gpipe
