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

/// A packing's extent is a multiple of this, unless it is all the rows, so no vector straddles its
/// end.
inline constexpr int64_t kRowQuantum = 16;

/// A step of generation has two packings: all its rows, and those whose logits are sampled. A
/// further extent is 1 if the step runs the encoder, and otherwise 0.
inline constexpr int kAllRows = 0, kSampledRows = 1, kEncoderExtent = rowsExtent(2);

/// The sizes that extents are rounded up to, since the libraries plan anew for each.
struct ExtentLadder {
  int64_t quantum, sizesInDoubling;
};
inline constexpr ExtentLadder kPackingLadder{kRowQuantum, 8};
/// No routine of generation sums over rows, so one may end inside a vector.
inline constexpr ExtentLadder kGenerationLadder{1, 4};

/// The extent that holds so many live rows.
constexpr int64_t extentFor(int64_t rows, int64_t capacity, ExtentLadder ladder = kPackingLadder) {
  rows = std::max<int64_t>(rows, 1);
  int64_t step = std::max(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows))) /
                              ladder.sizesInDoubling,
                          ladder.quantum);
  return std::min((rows + step - 1) / step * step, capacity);
}

} // namespace gpipe
