// The room that a plan sets aside for the libraries' scratch memory.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

/// The most workspace that the runtime will take for this launch: it passes over any way to run it
/// that needs more. The figure follows from the routine alone, so that no plan changes that choice,
/// and with it the bits.
int64_t workspaceReserve(pipe::LaunchOp launch, pipe::Routine routine,
                         const pipe::TargetInfo &target);

/// The one workspace that all launches of a rank's fragments share. The members of a fused launch
/// run at once, so theirs add up.
int64_t rankWorkspace(pipe::ProgramOp program, int rank, mlir::SymbolTable &routines);

} // namespace gpipe
