// Copies of weights that no one else can change, in scratch files.

#pragma once

#include "core/Program.h"
#include "formats/Safetensors.h"
#include "formats/Scratch.h"

namespace gpipe::runtime {

/// `weights`, with copies of those that a checkpoint takes from it and not from the ranks. So a
/// step can be saved whatever becomes of their file. `folder` is as for `Scratch`.
ArrayFile owningSavedWeights(const gpipe_program &program, const ArrayFile &weights,
                             const fs::path &folder = {});

} // namespace gpipe::runtime
