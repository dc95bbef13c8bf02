// Divides attention's heads among threads. Each head is computed alone, so the bits are the same
// however they are divided.

#include "cpu/Instructions.h"
#include "cpu/Routines.h"
#include "gpipe/contract/CpuBlocking.h"

#include <algorithm>
#include <omp.h>

namespace gpipe::runtime::cpu {

Routine prepareAttention(const gpipe_routine &routine, Exchange &exchange, size_t workspaceLimit) {
  const gpipe_attention &a = routine.attention;
  const SimdKernels &kernels = simdKernels();
  bool isGradient = routine.function == GPIPE_ATTENTION_GRAD;
  auto *attend = isGradient ? kernels.attendBack : kernels.attend;
  gpipe_int heads = isGradient ? a.key_heads : a.heads, items = a.samples * heads;
  size_t partBytes = alignedPart(
      sizeof(float) * attentionScratchFloats(a.keys, a.depth, a.value_depth, isGradient));
  // A lone thread makes two parts, so that a waiting rank can help.
  auto parts = static_cast<int>(
      std::min<size_t>(std::min<gpipe_int>(std::max(omp_get_max_threads(), 2), items),
                       std::max<size_t>(workspaceLimit / partBytes, 1)));

  return {[=, &routine, &exchange](void *const *buffers, std::byte *workspace) {
            AttentionCall call{nameBuffers(routine, buffers), routine.attention};
            // Each part takes all the samples of its heads, since their lengths differ.
            auto runPart = [&](int part) {
              for (gpipe_int item = items * part / parts; item < items * (part + 1) / parts; ++item)
                attend(call, item % call.shape.samples, item / call.shape.samples,
                       Buffer{workspace + part * partBytes});
            };
            runParts(parts, exchange, std::cref(runPart));
          },
          parts * partBytes};
}

} // namespace gpipe::runtime::cpu
