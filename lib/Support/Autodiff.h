// What differentiation notes for the runtime, which the passes carry along.

#pragma once

#include "llvm/ADT/StringRef.h"

namespace gpipe {

/// On the accumulator of one use of a trained weight, and then on its launch: an array of the
/// weight's name and the number of that use. The runtime measures gradients to clip them.
inline constexpr llvm::StringLiteral kGradientOf = "nn.gradient_of";

} // namespace gpipe
