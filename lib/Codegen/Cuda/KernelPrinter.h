// Prints one fused kernel as CUDA C++.

#pragma once

#include "Routines/CudaMapping.h"

#include "mlir/Support/IndentedOstream.h"

namespace gpipe {

enum class KernelForm : uint8_t {
  /// A `__global__` function of its buffers and, if it needs one, a `Scratch`.
  Launched,
  /// A `__device__` function that takes the number of its block before those.
  Called
};

/// Allows a thread all the registers that one block can have. Without a number of blocks, ptxas
/// picks an occupancy of its own, and spills registers to reach it.
std::string launchBounds(int64_t threads, int64_t blocks = 1);

mlir::LogicalResult printKernel(pipe::KernelOp kernel, KernelForm form,
                                mlir::raw_indented_ostream &os);

} // namespace gpipe
