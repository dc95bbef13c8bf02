// Reads a partitioned `pipe.program` as the plain structs of the schedule and the simulator.

#pragma once

#include "Schedule/Simulator.h"
#include "pipe/Pipe.h"

namespace gpipe {

static_assert([] {
  using enum pipe::FragmentKind;
  auto same = [](pipe::FragmentKind kind, RunKind run, gpipe_fragment_kind inRuntime) {
    return static_cast<int>(kind) == static_cast<int>(run) && static_cast<int>(kind) == inRuntime;
  };
  return same(Forward, RunKind::Forward, GPIPE_FORWARD) &&
         same(Backward, RunKind::Backward, GPIPE_BACKWARD) &&
         same(Update, RunKind::Update, GPIPE_UPDATE) &&
         same(WeightGradient, RunKind::WeightGradient, GPIPE_WEIGHT_GRADIENT) &&
         same(Recompute, RunKind::Recompute, GPIPE_RECOMPUTE);
}());

inline RunKind runKindOf(pipe::FragmentKind kind) { return static_cast<RunKind>(kind); }
inline pipe::FragmentKind fragmentKindOf(RunKind kind) {
  return static_cast<pipe::FragmentKind>(kind);
}

/// The times of the fragments and transfers, and what each fragment needs. It counts no memory.
PipelineCosts costsOf(pipe::ProgramOp program);

/// These write and read a program's `schedule`.
pipe::ScheduleAttr asAttribute(mlir::MLIRContext *context, llvm::StringRef name,
                               const Schedule &schedule);
Schedule plannedScheduleOf(pipe::ProgramOp program);

/// The runs of the `pipe.rank` ops, which leave out the fragments that do not exist.
Schedule scheduleOf(pipe::ProgramOp program);

} // namespace gpipe
