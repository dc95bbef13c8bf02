// What the importer notes on inputs and outputs for the runtime, which the passes carry along.

#pragma once

#include "llvm/ADT/StringRef.h"

namespace gpipe {

/// The element type in files, as in "u1", where it is not the one that is computed in.
inline constexpr llvm::StringLiteral kDeclaredType = "nn.declared";

/// On an input that the data may lack: "ones", "positions" or "tokens", as in the runtime's
/// `program.h`.
inline constexpr llvm::StringLiteral kFallback = "nn.fallback";

/// On an input whose every element is an index: the entries of the smallest table that it is looked
/// up in, and the node that does so.
inline constexpr llvm::StringLiteral kEntries = "nn.entries", kLookup = "nn.lookup";

/// On a hyperparameter: its value if the user gives none.
inline constexpr llvm::StringLiteral kPreset = "nn.preset";

} // namespace gpipe
