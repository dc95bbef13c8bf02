// Attention that never holds the whole matrix of scores.

#pragma once

#include "cuda/Libraries.h"

namespace gpipe::runtime::cuda {

/// For `GPIPE_ATTENTION` and `GPIPE_ATTENTION_GRAD`.
Routine prepareAttention(Libraries &libraries, const gpipe_routine &routine);
/// The same without Hopper's kernels: through cuDNN, or else the tiled ones.
Routine preparePortableAttention(Libraries &libraries, const gpipe_routine &routine);

} // namespace gpipe::runtime::cuda
