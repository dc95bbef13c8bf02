// Writes trained weights back into the ONNX model that they came from.

#pragma once

#include "Onnx/OnnxFile.h"
#include "formats/Checkpoint.h"

namespace gpipe {

struct ExportOptions {
  /// Whether to turn dropout off, have batch normalisation use its running statistics, and list no
  /// weight as an input.
  bool forInference = false;
  /// Whether a tensor that the model lacks is an error, and not just worth a warning.
  bool needsAllTensors = false;
};

/// Writes `model` to `output` with the tensors that `checkpoint` has, and with its adapters merged.
/// What was external data goes to `output` with ".data" appended. Returns sentences for the user,
/// and throws `Error`.
std::vector<std::string> exportModel(const OnnxFile &model, const Checkpoint &checkpoint,
                                     const fs::path &output, const ExportOptions &options = {});

} // namespace gpipe
