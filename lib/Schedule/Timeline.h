// Reads a partitioned `pipe.program` as the plain structs of the schedule and the simulator.

#pragma once

#include "Schedule/Simulator.h"
#include "pipe/Pipe.h"

namespace gpipe {

inline RunKind runKindOf(pipe::FragmentKind kind) { return static_cast<RunKind>(kind); }
inline pipe::FragmentKind fragmentKindOf(RunKind kind) {
  return static_cast<pipe::FragmentKind>(kind);
}

/// The times of the fragments and transfers, and what each fragment needs. It counts no memory.
PipelineCosts costsOf(pipe::ProgramOp program);

/// The runs of the `pipe.rank` ops, which leave out the fragments that do not exist.
Schedule scheduleOf(pipe::ProgramOp program);

} // namespace gpipe
