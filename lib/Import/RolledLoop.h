// Imports the body of a Loop or a Scan once, as a loop of the IR.

#pragma once

#include "Import/Node.h"

namespace gpipe {

/// From the carried values and an entry of each sequence, to the next carried values and an entry
/// of each result. It throws `Error` if it cannot stand for every step.
using LoopBody = llvm::function_ref<std::vector<GraphValue>(llvm::ArrayRef<GraphValue> carried,
                                                            llvm::ArrayRef<GraphValue> entries)>;

/// Returns the last carried values, and then the results with their steps first. Nothing if the
/// loop must be unrolled: if its steps are few, or differ in their shapes, or draw random numbers.
std::optional<std::vector<GraphValue>> rollLoop(nn::Builder &b, int64_t steps,
                                                llvm::ArrayRef<GraphValue> carried,
                                                llvm::ArrayRef<GraphValue> sequences,
                                                LoopBody body);

} // namespace gpipe
