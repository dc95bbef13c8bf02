// The flags that a program's commands share with the library's `gpipe_load`.

#pragma once

#include "commands/CommandLine.h"
#include "commands/Commands.h"

namespace gpipe::runtime {

inline constexpr int64_t kMostThreads = 1024, kMostSteps = int64_t{1} << 31;

void addModelFlags(CLI::App &command, CommonOptions &options);
void addDeviceFlags(CLI::App &command, PlatformOptions &options);
void addStepFlags(CLI::App &command, StepOptions &options, std::optional<uint64_t> &seed);
void addOptimizerFlags(CLI::App &command, OptimizerOptions &options);
/// Those of the last two kinds that were given, and that checkpoints keep.
Settings givenSettings(const CLI::App &command);
void checkStepFlags(const StepOptions &options);

} // namespace gpipe::runtime
