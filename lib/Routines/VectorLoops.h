// How a fused kernel's space is laid over a CPU's vectors and threads.

#pragma once

#include "Routines/RowPasses.h"

#include <numeric>

namespace gpipe {

/// A cache line of floats: one AVX-512 register, or two or four narrower ones. It is the same on
/// every processor, so that sums have the same order everywhere.
inline constexpr int64_t kLanes = 16;

struct VectorLoops {
  explicit VectorLoops(pipe::KernelOp kernel)
      : alongRow(kernel.getRowRank() > 0 && !readsAcrossRows(kernel)),
        vectorAxis((alongRow ? kernel.getSpace() : kernel.getParallelSpace()).size() - 1),
        lanes(kernel.getRowRank() > 0 && !alongRow ? lanesAcross(kernel.getSpace()[vectorAxis])
                                                   : kLanes),
        itemLength(kernel.getRowRank() > 0 ? lanes : kLongestItem),
        items(kernel.getParallelSpace()) {
    if (!alongRow)
      items.back() = llvm::divideCeilSigned(items.back(), itemLength);
  }

  static constexpr int64_t kLongestItem = 4096;

  /// A walk down columns jumps at every step, so it takes up to four cache lines at each.
  static int64_t lanesAcross(int64_t columns) {
    return std::max(std::gcd(columns, 4 * kLanes), kLanes);
  }

  bool alongRow;
  size_t vectorAxis;
  int64_t lanes;
  /// Unless vectors run along the row, an item is up to this many elements of the vector axis.
  int64_t itemLength;
  /// The independent pieces of work, which threads divide.
  nn::Shape items;
};

} // namespace gpipe
