// Where a program's weights come from, and whether a checkpoint's are its own.

#pragma once

#include "core/Program.h"
#include "formats/Checkpoint.h"

#include <set>

namespace gpipe::runtime {

/// The names of the weights that any of the program's pipelines reads.
std::set<std::string> weightsOf(const gpipe_program &program);

/// Those that training does not change.
std::set<std::string> frozenWeightsOf(const gpipe_program &program);
/// Those of them that checkpoints hold, as far as `weights` has them. Beside adapters, that is only
/// their scale.
std::vector<LazyArray> frozenWeightsToSave(const gpipe_program &program, const ArrayFile &weights);

/// Each array of `top`, and those of `base` that it lacks.
ArrayFile overlay(const ArrayFile &top, const ArrayFile &base);

/// Throws unless all processes have the same arrays. They read them only if their files differ.
void agreeOnArrays(std::string_view what, const ArrayFile &arrays);

/// Likewise for the checkpoint that each is to go on from.
void agreeOnCheckpoint(const RunState &saved);

/// All the weights that go with a checkpoint. Adapters and the weights that they adapt may each
/// come alone, and then `base` has the rest. Throws if the checkpoint is another model's; unless it
/// `resumes`, another graph with the same tensors gets only a warning.
ArrayFile weightsFrom(const gpipe_program &program, const Checkpoint &checkpoint, bool resumes,
                      const std::function<ArrayFile()> &base);

/// The same for a file or a checkpoint folder, where `own` is the file that the compiler wrote.
ArrayFile weightsFrom(const gpipe_program &program, const fs::path &path, const fs::path &own);

} // namespace gpipe::runtime
