// Runs the threads of a kernel's grid on one host thread.

#pragma once

#include "gpipe/emulated.h"

namespace gpipe::emulator {

/// Copies the arguments of a registered kernel.
BoundKernel bindKernel(const void *entry, void **arguments);

/// Reports threads that wait at a barrier or shuffle which others of theirs never reach.
void runGrid(const BoundKernel &kernel, uint3 grid, uint3 block);

} // namespace gpipe::emulator
