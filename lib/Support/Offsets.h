// Places blocks of memory so that no two that are live together overlap.

#pragma once

#include "gpipe/contract.h"

#include <cstdint>
#include <optional>
#include <vector>

namespace gpipe {

struct Lifetime {
  int64_t bytes;
  /// Both inclusive.
  int64_t first, last;
};

struct Offsets {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

/// Takes the blocks largest first, and puts each in the lowest gap that holds it.
Offsets assignOffsets(const std::vector<Lifetime> &blocks);

/// The same within the memory of `owners`, which lie one after another. A block goes below the
/// first of them that may be live with it, or gets no offset.
std::vector<std::optional<int64_t>> fitWhereIdle(const std::vector<Lifetime> &blocks,
                                                 const std::vector<Lifetime> &owners);

/// An order for those owners that leaves much room: blocks that start late and end early come
/// first.
std::vector<size_t> innermostFirst(const std::vector<Lifetime> &blocks);

} // namespace gpipe
