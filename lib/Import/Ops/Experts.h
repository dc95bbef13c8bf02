// Finds and builds the GEMMs of a mixture of experts.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// `lhs` times `rhs` as a routed GEMM, if one is vectors and the other is their matrices, looked up
/// in a stored stack. Null otherwise. Both have the batch axes of the result.
mlir::Value multiplyByChosen(nn::Builder &b, mlir::Value lhs, mlir::Value rhs);

} // namespace gpipe
