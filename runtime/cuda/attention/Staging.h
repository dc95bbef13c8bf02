// Copies of attention's operands, in a form that cuDNN takes: each sample starts at its first key
// that is not hidden, and has a length. Long ones are cut into blocks.

#pragma once

#include "cuda/attention/Call.h"

namespace gpipe::runtime::cuda {

/// cuDNN and the Hopper kernels take a sample whose mask only hides keys before and after one run
/// of them. Any other has no `keys` here.
struct StagedSample {
  int firstQuery, queries, firstKey, keys;
};

/// Each block's counts start at a multiple of 16 bytes.
GPIPE_ANYWHERE constexpr gpipe_int countsInBlock(gpipe_int samples) {
  return (samples + 3) / 4 * 4;
}

/// The copies of the queries' side or of the keys', as [blocks, samples, heads, block, depth].
struct StagedSide {
  gpipe_int firstHead, heads, block, blocks;
  /// Those of q and the output, or of k and v.
  void *tensors[2];
  /// For one block, what cuDNN writes. For all, their sums in float32, if there are several.
  void *gradients[2];
  float *sums[2];
  /// Of each sample, in each block.
  int *counts;
};

/// The one parameter of each kernel. They take some of the samples, and some heads of those.
struct Staging {
  gpipe_attention attention;
  AttentionBuffers buffers;
  StagedSample *staged;
  gpipe_int firstSample, samples;
  StagedSide queries, keys;
  void *outputGrad;
  float *logSums;
  /// The pair of blocks that `planSumming` adds.
  gpipe_int queryBlock, keyBlock;
};

/// Fills in `staged`, for all samples.
AttentionLaunch planSorting(const Staging &staging);
/// In a backward pass, it also zeroes the sums.
AttentionLaunch planCopyIn(const Staging &staging);
AttentionLaunch planSumming(const Staging &staging);
AttentionLaunch planCopyOut(const Staging &staging);

} // namespace gpipe::runtime::cuda
