// The room that a GPU needs for a step's inputs and outputs.

#pragma once

#include "Support/Offsets.h"
#include "gpipe/contract.h"
#include "pipe/Pipe.h"

namespace gpipe {

/// It holds an input for all micro-batches, of this step and of the next, unless the caller lends
/// it.
inline int64_t stagedBytes(nn::InputOp input, int microBatches) {
  if (input.getSource() == nn::InputSource::Hyperparameter ||
      nn::kCallersLoss.isOn(input->getParentOfType<mlir::ModuleOp>()))
    return 0;
  return 2 * alignBuffer(nn::bytesOf(input) * (input.getBatchAxis() ? microBatches : 1));
}

inline int64_t stagedBytes(pipe::OutputOp output) {
  int64_t bytes = nn::bytesOf(output.getValue());
  return stagesOutput(bytes, output.getBatchAxis().has_value()) &&
                 !nn::kCallersLoss.isOn(output->getParentOfType<mlir::ModuleOp>())
             ? alignBuffer(bytes)
             : 0;
}

} // namespace gpipe
