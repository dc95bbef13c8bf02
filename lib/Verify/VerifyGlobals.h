// Proves that a module's programs can share their globals.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

/// Throws Error unless, on each rank of an allocated program,
///  - only the main program writes a global: once, in its update, and after its last read;
///  - a global that the main program writes anywhere is written on every rank that holds it; and
///  - any other program finds in the store only what the main program keeps whole at that address.
void verifyGlobals(pipe::ProgramOp program);

} // namespace gpipe
