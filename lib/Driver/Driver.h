// Strings the compiler's steps together, from an ONNX file to a program.

#pragma once

#include <ostream>

#include "Support/Options.h"

namespace gpipe {

/// Both print the plan to `out`, and throw `Error`. Files appear only if all went well.
void planModel(const CompileOptions &options, std::ostream &out);
void compileModel(const CompileOptions &options, std::ostream &out);

} // namespace gpipe
