// Orders a fragment's launches so that its collectives are under way while others compute.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"

#include <vector>

namespace gpipe {

struct OverlapItem {
  enum Kind : uint8_t {
    Compute,
    /// Nothing in the fragment reads its result, so it can wait.
    Accumulation,
    Collective,
    /// A collective that reads only a global, so it can start at any time.
    Gather
  } kind = Compute;
  /// The earlier items that it reads.
  llvm::SmallVector<int, 2> inputs;
  /// Of an accumulation, in any unit.
  double work = 0;

  bool isAsynchronous() const { return kind == Collective || kind == Gather; }
};

/// The items' numbers, in their new order.
std::vector<int> orderForOverlap(llvm::ArrayRef<OverlapItem> items);

/// For each collective, how long later work waits for it in that order. They share one stream.
std::vector<double> exposedTimes(llvm::ArrayRef<OverlapItem> items, llvm::ArrayRef<double> times);

} // namespace gpipe
