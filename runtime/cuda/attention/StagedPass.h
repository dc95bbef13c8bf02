// A pass of cuDNN's attention on copies of its operands. The tiled kernels take the samples that
// are left.

#pragma once

#include "cuda/Libraries.h"
#include "cuda/attention/Plans.h"
#include "cuda/attention/Staging.h"
#include "cuda/attention/Tiled.h"

namespace gpipe::runtime::cuda {

class StagedPass {
public:
  StagedPass(Libraries &libraries, const gpipe_routine &routine, const gpipe_attention &a,
             bool isBackward, CallSize size);

  void run(void *const *buffers, std::byte *workspace) const;
  size_t workspaceBytes() const;
  std::string method() const;
  gpipe_int calls() const;

private:
  /// Points the copies at their places in the workspace, and returns the end of those.
  size_t place(Staging &staging, std::byte *workspace) const;
  GraphRequest requestFor(const Libraries &libraries) const;
  /// Calls cuDNN on the staging's pair of blocks.
  void execute(const Staging &staging, std::byte *workspace) const;
  bool hasBlocks() const { return shape.queries.blocks * shape.keys.blocks > 1; }

  const gpipe_routine &routine;
  cudaStream_t stream;
  bool isBackward;
  Staging shape;
  AttentionLaunch sorting, copyIn, summing, copyOut;
  AttentionLaunches tiled;
  /// For the pairs of blocks on the diagonal, and for the others.
  std::shared_ptr<const GraphPlan> onDiagonal, offDiagonal;
};

} // namespace gpipe::runtime::cuda
