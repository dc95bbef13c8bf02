// An extent counts the live rows of a micro-batch's tensors. The rows beyond it affect nothing.

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace gpipe {

/// Those of a loop's present chunk.
inline constexpr int kChunkExtent = 0;
/// The rows that a packing has filled, and the positions up to the end of its longest span.
constexpr int rowsExtent(int packing) { return 1 + 2 * packing; }
constexpr int stepsExtent(int packing) { return 2 + 2 * packing; }
constexpr int packingOfExtent(int extent) { return (extent - 1) / 2; }

/// An extent is a multiple of this, unless it is all the rows, so no vector straddles its end.
inline constexpr int64_t kRowQuantum = 16;

/// The extent that holds so many live rows. There are eight to each doubling, since the libraries
/// plan anew for each.
constexpr int64_t extentFor(int64_t rows, int64_t capacity) {
  rows = std::max<int64_t>(rows, 1);
  int64_t step =
      std::max(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows)) / 8), kRowQuantum);
  return std::min((rows + step - 1) / step * step, capacity);
}

} // namespace gpipe
