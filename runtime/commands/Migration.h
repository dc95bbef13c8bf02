// Completes stored files that lack some of a program's tensors, as those of earlier releases do.

#pragma once

#include "core/Program.h"
#include "formats/Array.h"

namespace gpipe::runtime {

/// `stored`, with each of the program's optional weights. `base` has them as they were compiled.
ArrayFile withOptionalWeights(const gpipe_program &program, const ArrayFile &stored,
                              const std::function<ArrayFile()> &base);

/// `stored`, with the optimizer's state for copies of its weights, and with zeros for weights that
/// did not train. Warns of those.
ArrayFile withAllOptimizerState(const gpipe_program &program, const gpipe_pipeline &train,
                                const ArrayFile &stored);

/// Whether `name` is one that PyTorch's exporters give a constant. Until gpipe captured modules
/// itself, their checkpoints held the large ones.
bool isExportersConstant(std::string_view name);

} // namespace gpipe::runtime
