// What the two ways to call cuDNN's attention share.

#pragma once

#include "cuda/attention/Call.h"
#include "cuda/attention/Frontend.h"

#include <memory>

namespace gpipe::runtime::cuda {

/// Throws `Unsupported` for what cuDNN is known to lack or to get wrong. It refuses the rest
/// itself.
void checkLimits(const gpipe_attention &a);

/// Throws `TooLarge` for more samples or heads than one call can launch.
void checkGrid(gpipe_int samples, gpipe_int heads);

/// Shares plans among all routines that are alive, since each takes a compilation.
std::shared_ptr<const GraphPlan> findOrPlan(cudnnHandle_t handle, const GraphRequest &request);

/// How much of a pass one call takes: some of the samples, or some of one sample's heads of keys,
/// or one head's pair of blocks of queries and keys. Up to Hopper, a deterministic backward pass
/// keeps the gradient of each of its scores in its workspace.
struct CallSize {
  /// Goes on to the next smaller size, if there is one.
  bool shrink(const gpipe_attention &a, bool cutsBlocks);

  gpipe_int samples, keyHeads;
  /// 0 for all positions.
  gpipe_int block = 0;
};

/// Takes the fewest calls that fit.
template <typename Pass, typename... Arguments>
Pass planLargest(const gpipe_attention &a, bool cutsBlocks, Arguments &...arguments) {
  for (CallSize size{a.samples, a.key_heads};;)
    try {
      return Pass(arguments..., size);
    } catch (const TooLarge &) {
      if (!size.shrink(a, cutsBlocks))
        throw;
    }
}

} // namespace gpipe::runtime::cuda
