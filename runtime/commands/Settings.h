// The optimizer's flags, which a checkpoint keeps so that a resumed run goes on with them.

#pragma once

#include "commands/Stepper.h"

namespace gpipe::runtime {

/// As in `--lr 0.01 --betas 0.9, 0.95`.
std::string formatSettings(const Settings &settings);

/// `given`, with the checkpoint's settings wherever it has none of its own. Warns of those that
/// differ, and of those that the program has no use for.
StepOptions resumeSettings(StepOptions given, const RunState &saved, const gpipe_pipeline &train);

/// The last step of a schedule that has no `--decay-steps`, in a resumed run of `totalSteps`. That
/// is 0 if the run has no known end.
int64_t resumeScheduleEnd(const StepOptions &given, const RunState &saved, int64_t totalSteps);

} // namespace gpipe::runtime
