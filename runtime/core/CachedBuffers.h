// The buffers of a `GPIPE_CACHED_ATTENTION` or `GPIPE_CROSS_ATTENTION` by name, and where a key
// lies in its cache. The functions are static for the sake of the CPU's `simd` folder.

#pragma once

#include "gpipe/contract/Generation.h"

namespace gpipe::runtime {

/// Their offsets are applied. Those that the routine lacks are null.
struct CachedBuffers {
  /// Of the queries, keys, values and output.
  gpipe_type type;
  const void *q, *k, *v;
  const float *bias, *mask;
  const int64_t *segments, *slots, *positions;
  const int *pages;
  char *cache;
  void *output;
  bool isCross;
  PageLayout layout;
};

/// The page with a key of the request in `slot`. An encoder's keys fill their pages, so those are
/// fixed.
GPIPE_ANYWHERE static constexpr char *pageOf(const gpipe_attention &a, const CachedBuffers &b,
                                             gpipe_int slot, gpipe_int key) {
  gpipe_int entry = (slot - 1) * pagesFor(a.keys) + key / kPageKeys;
  return b.cache + (b.isCross ? entry : b.pages[entry]) * b.layout.page;
}

/// Whose a row of new keys is. The slot is 0 for a row that is not kept.
struct NewKey {
  gpipe_int slot, position;
};
GPIPE_ANYWHERE static constexpr NewKey newKeyIn(const CachedBuffers &b, gpipe_int row) {
  return b.isCross ? NewKey{b.pages[0], row} : NewKey{b.slots[row], b.positions[row]};
}

/// The keys in the band of a query's position.
struct KeyRange {
  gpipe_int first, end;
};
GPIPE_ANYWHERE static constexpr KeyRange bandOf(const gpipe_attention &a, gpipe_int position) {
  gpipe_int end = position + a.ahead + 1;
  return {position > a.behind ? position - a.behind : 0, end < a.keys ? end : a.keys};
}

} // namespace gpipe::runtime
