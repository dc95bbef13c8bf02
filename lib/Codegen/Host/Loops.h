// A loop, as the runtime's table.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

/// The function and the parameters of a `gpipe_routine`.
std::string describeLoop(pipe::LoopOp loop);

} // namespace gpipe
