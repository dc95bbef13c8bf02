// What the importer and the driver leave for `--nn-attach-loss`.

#pragma once

#include "llvm/ADT/StringRef.h"

namespace gpipe {

/// A loss of this name, followed by an output's, is one that the model computes.
inline constexpr llvm::StringLiteral kOutputLoss = "output:";

/// A loss of this name is the first output of the model `kLossModel`.
inline constexpr llvm::StringLiteral kGraphLoss = "graph", kLossModel = "loss";

/// On a module: the first output's axis of classes, if not the last. Negative ones count from the
/// end.
inline constexpr llvm::StringLiteral kClassAxis = "nn.class_axis";

/// On the division that ends a loss, if its operands are a micro-batch's shares of the sum and
/// of the count. With a count of 0, the loss is the sum.
inline constexpr llvm::StringLiteral kBatchQuotient = "nn.batch_quotient";

} // namespace gpipe
