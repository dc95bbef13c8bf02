#include "cuda/attention/Plans.h"

#include "cuda/Libraries.h"
#include "gpipe/contract/CudaLimits.h"

#include <bit>

namespace gpipe::runtime::cuda {

/// Refuses what some releases get wrong without saying so.
static void checkRelease(const gpipe_attention &a, int capability) {
  size_t version = cudnnGetVersion();
  bool hasWideUnequalHeads = a.depth != a.value_depth && std::max(a.depth, a.value_depth) > 128;
  if (version == 91000 || version == 91001 ||
      (version >= 91100 && version < 91300 && a.trains && hasWideUnequalHeads))
    throw Unsupported("this release of cuDNN has known faults in attention");
  // There the frontend uploads lengths from a temporary, which a graph's replay would read.
  if (version <= 91500 && a.trains && a.keys % 128 != 0)
    throw Unsupported("cuDNN before 9.15.1 needs a multiple of 128 keys to train");
  if (capability >= 100 && a.queries == 1)
    throw Unsupported("cuDNN has known faults with a single query from Blackwell on");
}

void checkLimits(const gpipe_attention &a) {
  checkRelease(a, currentCapability());
  if (!(a.scale > 0))
    throw Unsupported("cuDNN needs a positive scale");
  auto isAligned = [&](const gpipe_heads &layout, gpipe_int positions, gpipe_int heads,
                       gpipe_int rows) {
    auto fits = [](gpipe_int stride, gpipe_int size) {
      return size == 1 || (stride > 0 && stride % kAttentionVector == 0);
    };
    return layout.offset % kAttentionVector == 0 &&
           fits(layout.sample_stride, rows > 0 ? 1 : a.samples) &&
           fits(layout.position_stride, positions) && fits(layout.head_stride, heads);
  };
  if (!isAligned(a.q, a.queries, a.heads, a.query_rows) ||
      !isAligned(a.k, a.keys, a.key_heads, a.key_rows) ||
      !isAligned(a.v, a.keys, a.key_heads, a.key_rows))
    throw Unsupported("cuDNN needs distinct rows that start at multiples of 16 bytes");
}

void checkGrid(gpipe_int samples, gpipe_int heads) {
  // It plans more, and then fails to launch them.
  if (std::max(samples, heads) > 65535)
    throw TooLarge("cuDNN takes at most 65,535 samples or heads at once");
}

std::shared_ptr<const GraphPlan> findOrPlan(cudnnHandle_t handle, const GraphRequest &request) {
  struct Entry {
    cudnnHandle_t handle;
    GraphRequest request;
    std::weak_ptr<const GraphPlan> plan;
  };
  thread_local std::vector<Entry> entries;
  std::erase_if(entries, [](const Entry &entry) { return entry.plan.expired(); });
  for (const Entry &entry : entries)
    if (auto plan = entry.plan.lock(); plan && entry.handle == handle && entry.request == request)
      return plan;
  auto plan = std::make_shared<const GraphPlan>(planGraph(handle, request));
  entries.push_back({handle, request, plan});
  return plan;
}

bool CallSize::shrink(const gpipe_attention &a, bool cutsBlocks) {
  constexpr gpipe_int kTile = 128;
  auto nextDivisor = [](gpipe_int total, gpipe_int &divisor) {
    while (divisor > 1)
      if (total % --divisor == 0)
        return true;
    return false;
  };
  if (nextDivisor(a.samples, samples) || nextDivisor(a.key_heads, keyHeads))
    return true;
  gpipe_int longest = std::max(a.queries, a.keys), before = block > 0 ? block : longest;
  gpipe_int count = 2 * static_cast<gpipe_int>(
                            std::bit_ceil(static_cast<uint64_t>((longest + before - 1) / before)));
  block = (longest + count * kTile - 1) / (count * kTile) * kTile;
  return cutsBlocks && block < before;
}

} // namespace gpipe::runtime::cuda
