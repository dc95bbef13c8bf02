// The names under which programs and checkpoints hold low-rank adapters (LoRA).
//
// A weight W with an adapter counts as W + scale * B A, reshaped to W's shape. B has W's rows, as W
// is stored, whichever way round the model multiplies by it. A stack of experts has stacks of
// factors.

#pragma once

#include "formats/Checkpoint.h"

namespace gpipe {

/// After a weight's name, these name its factors: B of [rows, rank], and A of [rank, columns].
inline constexpr const char *kAdapterB = ".lora_B", *kAdapterA = ".lora_A";

/// A float32 scalar, alpha over the rank. A program or a file has adapters if it has this.
inline constexpr const char *kAdapterScale = "gpipe.lora_scale";

/// Gives a frozen weight's bytes, or none if it is missing.
using ReadBase = std::function<Bytes(const std::string &name)>;

/// Says how the frozen weights differ from those that a checkpoint's adapters were trained on, as
/// in "tensor 'w' differs", or returns "". Other exports of a model give their constants each
/// other's names, so unless it is the `sameGraph`, only the adapted weights count.
std::string describeOtherBase(const Checkpoint &checkpoint, bool sameGraph, const ReadBase &read);

} // namespace gpipe
