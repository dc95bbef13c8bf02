// Attention by kernels of our own, for every type, shape and mask.

#pragma once

#include "cuda/attention/Call.h"

#include <vector>

namespace gpipe::runtime::cuda {

struct StagedSample;

/// The one parameter of each kernel.
struct TiledArguments {
  gpipe_attention attention;
  AttentionBuffers buffers;
  /// The backward pass has each row of the output times that of its gradient here, and after those
  /// the parts of a relative bias's gradient.
  float *workspace;
  /// If not null, the kernels leave out the samples that others take.
  const StagedSample *staged;
  /// Makes the forward pass follow cuDNN's, and redo only the tiles with a wholly masked row.
  bool mendsMaskedRows;
};

using AttentionLaunches = std::vector<AttentionLaunch>;

/// Those that multiply. The second is for 16 bits, if `hasTensorTiles`.
AttentionLaunches planScalarTiles(const gpipe_attention &attention, bool isBackward);
AttentionLaunches planTensorTiles(const gpipe_attention &attention, bool isBackward);
/// Whether the kernels were built with tensor cores for this thread's GPU.
bool hasTensorTiles();

/// Zeroes the rows of a pass's packed results that belong to no sample.
AttentionLaunches planGaps(const gpipe_attention &attention);
/// All of a pass.
AttentionLaunches planTiled(const gpipe_attention &attention, gpipe_type type, bool isBackward);

} // namespace gpipe::runtime::cuda
