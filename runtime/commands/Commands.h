// What a compiled program can do.

#pragma once

#include "commands/Stepper.h"
#include "core/Device.h"
#include "core/Program.h"
#include "generation/Request.h"

#include <optional>

namespace gpipe::runtime {

struct CommonOptions {
  std::vector<fs::path> data;
  /// What the compiler wrote beside the program.
  fs::path ownWeights;
  fs::path weights, log, trace, profile;
  PlatformOptions platform;
  bool verbose = false, printsTimings = false;
  /// Of the random ops in `infer` and `eval`.
  uint64_t noiseSeed = 0;
};

struct TrainingOptions : StepOptions {
  /// One of these is positive.
  int64_t steps = 0, epochs = 0;
  /// What is not given comes from the checkpoint, or else is 0 and true.
  std::optional<uint64_t> givenSeed;
  std::optional<bool> shuffle;
  fs::path checkpoint;
  bool resume = false, overwrite = false;
  /// These too come from the checkpoint.
  std::optional<int64_t> checkpointEvery, checkpointsKept;
  std::vector<fs::path> validation;
  /// 0 for each epoch.
  int64_t validateEvery = 0;
};

void infer(const gpipe_program &program, const CommonOptions &options, const fs::path &output);
void generate(const gpipe_program &program, const CommonOptions &options,
              const SamplingOptions &sampling, const fs::path &output);
void evaluate(const gpipe_program &program, const CommonOptions &options);
void train(const gpipe_program &program, const CommonOptions &options,
           const TrainingOptions &given);
void printInfo(const gpipe_program &program, const CommonOptions &options);

} // namespace gpipe::runtime
