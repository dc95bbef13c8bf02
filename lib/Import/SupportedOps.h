#pragma once

#include "llvm/Support/raw_ostream.h"

namespace gpipe {

/// A Markdown table of the ONNX ops that import.
void printSupportedOps(llvm::raw_ostream &os);

} // namespace gpipe
