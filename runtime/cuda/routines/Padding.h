// Tensor cores reach their speed only on rows that start and end at multiples of 16 bytes. A large
// GEMM whose rows do not, as with a vocabulary of 50257, runs on padded copies instead.

#pragma once

#include "cuda/routines/Gemm.h"

#include <optional>

namespace gpipe::runtime::cuda {

/// Whether the copies can be expected to cost less than they gain.
bool gainsFromPadding(const Gemm &gemm);

/// For one GEMM without an epilogue, whose result is the buffer at `resultBuffer`. There is none
/// if even a thin block's copies exceed the limit on workspace.
std::optional<Routine> preparePadded(Libraries &libraries, const Gemm &gemm, int resultBuffer);

} // namespace gpipe::runtime::cuda
