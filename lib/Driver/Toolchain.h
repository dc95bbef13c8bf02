// Compiles generated sources and links them to the runtime, with the tools that built it.

#pragma once

#include "Driver/Choices.h"

namespace gpipe {

/// Throws if this build of gpipe lacks the target.
void checkTargetIsBuilt(Target target);

/// `kernels` is an object file for the CPU, and CUDA source otherwise. Throws if a tool fails.
void buildProgram(Target target, std::string_view host, std::string_view kernels,
                  const fs::path &program);

} // namespace gpipe
