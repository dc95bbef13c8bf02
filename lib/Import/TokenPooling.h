// Turns an output for each token into one for each sample.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// Whether `output` is [samples, tokens, features]. `mask`, of [samples, tokens], may be null.
bool hasTokens(mlir::Value output, mlir::Value mask);

/// The "mean" of the tokens that are not masked, the first of them ("cls"), or the "last". A sample
/// without any gives zeros.
mlir::Value poolTokens(nn::Builder &b, llvm::StringRef kind, mlir::Value output, mlir::Value mask);

} // namespace gpipe
