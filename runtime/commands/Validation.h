// Evaluates the weights that are being trained, on other data.

#pragma once

#include "commands/Run.h"

namespace gpipe::runtime {

/// It reads them where training keeps them, and borrows the memory of training's activations.
class Validation {
public:
  /// Checks the data and opens the pipeline now, so that neither fails hours into the run.
  Validation(const gpipe_program &program, Executor &executor, std::span<const fs::path> paths);

  LossSums evaluate();

private:
  const gpipe_pipeline &pipeline;
  DataSet data;
  Executor &executor;
};

} // namespace gpipe::runtime
