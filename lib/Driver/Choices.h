// Fills in what the user left to the compiler.

#pragma once

#include "gpipe/Driver/Driver.h"
#include "gpipe/Import/Signature.h"

namespace gpipe {

enum class Target : uint8_t { Cpu, Cuda, CudaEmulated };

struct Choices {
  Target target;
  int stages;
  int64_t batch, microBatchSize;
};

/// With `splits` false, a batch stays whole unless the flags say otherwise.
Choices choose(const CompileOptions &options, const Signature &signature, bool splits = true);

} // namespace gpipe
