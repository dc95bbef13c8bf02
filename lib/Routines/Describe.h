// Reduces a launch to what the cost model needs to know of it.

#pragma once

#include "Cost/Workload.h"
#include "pipe/Pipe.h"

namespace gpipe {

/// The same for all launches of one routine, so callers cache it.
/// For a loop, it is the copies of one step.
Workload describeLaunch(pipe::LaunchOp launch, pipe::Routine routine);

/// As GEMMs, for `rows` that each have so many `keys` to see.
Workload describeCachedAttention(const gpipe_attention &a, int64_t rows, int64_t keys,
                                 int64_t elementBytes);

} // namespace gpipe
