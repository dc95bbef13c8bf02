// Cuts evaluation and inference where training is cut, so that they find its weights in place.

#pragma once

#include "Plan/ProgramGraph.h"

namespace gpipe {

/// The chunk of each unit of `other`, given that of each unit of `main`. No unit comes before one
/// that it reads. The two are fused differently, so a kernel at a cut may still need a weight from
/// the other side, and then gets a copy.
std::vector<int> followCuts(const ProgramGraph &other, const ProgramGraph &main,
                            const std::vector<int> &chunkOf);

} // namespace gpipe
