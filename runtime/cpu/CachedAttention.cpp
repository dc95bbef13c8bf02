// Writes a step's keys into their pages, and divides its queries among threads. A page has each
// head's keys as [depth, keys], so that a vector holds many keys' scores, and its values as [keys,
// depth].

#include "cpu/Instructions.h"
#include "cpu/Routines.h"

#include <atomic>
#include <cstring>
#include <omp.h>

namespace gpipe::runtime::cpu {
namespace {

template <typename Element>
void keepNewKeys(const gpipe_attention &a, const CachedBuffers &b) {
  for (gpipe_int row = 0; row < a.key_rows; ++row) {
    auto [slot, position] = newKeyIn(b, row);
    if (slot == 0)
      continue;
    char *page = pageOf(a, b, slot, position);
    gpipe_int key = position % kPageKeys;
    for (gpipe_int head = 0; head < a.key_heads; ++head) {
      auto from = [&](const void *tensor, const gpipe_heads &at) {
        return static_cast<const Element *>(tensor) + row * at.position_stride +
               head * at.head_stride;
      };
      const Element *newKey = from(b.k, a.k);
      Element *keys = Buffer{page + head * b.layout.head},
              *values = Buffer{page + head * b.layout.head + b.layout.values};
      for (gpipe_int i = 0; i < a.depth; ++i)
        keys[i * kPageKeys + key] = newKey[i];
      values += key * paddedDepth(a.value_depth);
      std::fill(std::copy_n(from(b.v, a.v), a.value_depth, values),
                values + paddedDepth(a.value_depth), 0);
    }
    float *mask = Buffer{page + b.layout.mask};
    for (gpipe_int head = 0; b.mask && head < a.heads; ++head)
      mask[head * kPageKeys + key] =
          b.mask[row * a.mask.position_stride + head * a.mask.head_stride];
  }
}

/// Neighbouring rows of one request share their keys. Returns the products that all of them take.
gpipe_int listBlocks(const gpipe_attention &a, const CachedBuffers &b,
                     std::vector<CachedRows> &blocks) {
  blocks.clear();
  gpipe_int keys = 0;
  for (gpipe_int row = 0; row < a.query_rows; ++row) {
    if (row == 0 || b.slots[row] != b.slots[row - 1] || blocks.back().count == rowsInCachedBlock(a))
      blocks.push_back({row, 0});
    ++blocks.back().count;
    KeyRange band = bandOf(a, b.positions[row]);
    keys += band.end - band.first;
  }
  return keys * a.heads * (a.depth + a.value_depth);
}

} // namespace

Routine prepareCachedAttention(const gpipe_routine &routine, Exchange &exchange,
                               size_t workspaceLimit) {
  constexpr gpipe_int kFewestToDivide = 64 << 10, kFewestToHalve = 16 << 20;
  const gpipe_attention &a = routine.attention;
  size_t partBytes = alignedPart(sizeof(float) * cachedScratchFloats(a));
  int threads = omp_get_max_threads();
  auto mostParts =
      static_cast<int>(std::clamp<size_t>(workspaceLimit / partBytes, 1, std::max(threads, 2)));

  return {[=, &a, &routine, &exchange, blocks = std::vector<CachedRows>(a.query_rows)](
              void *const *buffers, std::byte *workspace) mutable {
            CachedCall call{nameCachedBuffers(routine, buffers), a};
            (is16Bit(call.type) ? keepNewKeys<uint16_t> : keepNewKeys<float>)(a, call);
            bool divides =
                listBlocks(a, call, blocks) >= (threads > 1 ? kFewestToDivide : kFewestToHalve);
            gpipe_int items = std::ssize(blocks) * a.key_heads;
            // Requests differ in length, so each thread takes the next item when it is free.
            std::atomic<gpipe_int> next = 0;
            auto runPart = [&](int part) {
              for (gpipe_int item = next++; item < items; item = next++)
                simdKernels().attendCached(call, blocks[item / a.key_heads], item % a.key_heads,
                                           Buffer{workspace + part * partBytes});
            };
            runParts(divides ? mostParts : 1, exchange, std::cref(runPart));
          },
          mostParts * partBytes};
}

} // namespace gpipe::runtime::cpu
