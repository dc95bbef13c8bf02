#include "cuda/attention/Attention.h"

#include "comm/Processes.h"
#include "cuda/attention/Fused.h"
#include "cuda/attention/Hopper.h"
#include "cuda/attention/Tiled.h"
#include "gpipe/contract/CudaLimits.h"

#include "core/Operands.h"
#include <algorithm>
#include <mutex>

namespace gpipe::runtime::cuda {
namespace {

Routine prepareTiledAttention(cudaStream_t stream, const gpipe_routine &routine,
                              std::string_view reason) {
  const gpipe_attention &a = routine.attention;
  bool backward = routine.function == GPIPE_ATTENTION_GRAD;
  AttentionLaunches launches = planTiled(a, attentionType(routine), backward);

  auto run = [&routine, launches, stream](void *const *buffers, std::byte *workspace) {
    TiledArguments arguments{routine.attention, nameBuffers(routine, buffers),
                             reinterpret_cast<float *>(workspace)};
    for (const AttentionLaunch &launch : launches)
      launch.enqueue(&arguments, stream);
  };
  return {run, backward ? tiledWorkspaceFloats(a) * sizeof(float) : 0,
          concat("tiled kernels (", reason, ")"), launches.size()};
}

} // namespace

Routine prepareAttention(Libraries &libraries, const gpipe_routine &routine) {
  const gpipe_attention &a = routine.attention;
  // Offsets have 64 bits, but a position along one axis has 32.
  if (std::max({a.queries, a.keys, a.depth, a.value_depth}) > gpipe_int{1} << 29U)
    throw Error("the attention ", quote(routine.name), " is too large for one launch");
  if (attentionType(routine) != GPIPE_F32 && suitsHopperKernels(a) && currentCapability() == 90)
    return prepareHopperAttention(libraries.stream, routine,
                                  currentAttribute(cudaDevAttrMultiProcessorCount));
  return preparePortableAttention(libraries, routine);
}

Routine preparePortableAttention(Libraries &libraries, const gpipe_routine &routine) {
  const gpipe_attention &a = routine.attention;
  const char *foreseen = attentionType(routine) == GPIPE_F32 ? "cuDNN has no attention in float32"
                                                             : whyNotFused(shapeOf(a));
  if (foreseen)
    return prepareTiledAttention(libraries.stream, routine, foreseen);
  try {
    return prepareFusedAttention(libraries, routine);
  } catch (const Unsupported &reason) {
    static std::once_flag once;
    if (currentCapability() >= 80) // The plan expects nothing else of older GPUs.
      std::call_once(once, [&] {
        warn(concat("attention takes gpipe's tiled kernels, and so longer than the plan predicts (",
                    reason.what(), ")"));
      });
    return prepareTiledAttention(libraries.stream, routine, reason.what());
  }
}

} // namespace gpipe::runtime::cuda
