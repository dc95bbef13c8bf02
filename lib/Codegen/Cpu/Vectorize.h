// What `--pipe-vectorize-kernels` tells the object emitter about each function.

#pragma once

#include "llvm/ADT/StringRef.h"

namespace gpipe {

/// The number of independent items, and of points in the kernel's space.
inline constexpr llvm::StringLiteral kItemsAttribute = "pipe.items",
                                     kElementsAttribute = "pipe.elements";

} // namespace gpipe
