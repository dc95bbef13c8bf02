// Spells a library call in C.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

/// The first two fields of its `gpipe_routine`: the function and its parameters.
std::string describeLibraryCall(pipe::LibraryOp op);

} // namespace gpipe
