// A checkpoint folder: safetensors files, and a `checkpoint.json` that names the current ones.

#pragma once

#include "formats/Safetensors.h"

#include <optional>

namespace gpipe {

struct Checkpoint {
  /// The number of steps taken.
  int64_t step = 0;
  fs::path weights, optimizerState;
};

/// Returns nothing if the folder holds no checkpoint, or does not exist.
std::optional<Checkpoint> readCheckpoint(const fs::path &folder);

/// Replaces the folder's checkpoint. A crash at any point leaves the old one or the new one whole.
void writeCheckpoint(const fs::path &folder, int64_t step, std::vector<LazyArray> weights,
                     std::vector<LazyArray> optimizerState);

/// Opens a file of tensors, or the weights of a checkpoint folder.
ArrayFile openWeights(const fs::path &path);

} // namespace gpipe
