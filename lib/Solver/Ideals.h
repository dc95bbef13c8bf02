// Lists ideals: the sets of vertices that can precede a cut. Each is one prefix of a linear order,
// and some extra vertices from beyond the first that it lacks.

#pragma once

#include "Solver/Orders.h"

namespace gpipe::solver {

/// An ideal as an earlier one of its list, and the position of one more vertex. Number 0 is the
/// prefix itself, so the list starts at 1.
struct Extension {
  int parent, position;
};

/// By the length of the prefix.
using Ideals = std::vector<std::vector<Extension>>;

/// Every ideal that can be a cut of a partition with no load above `ceiling`. Returns nothing if
/// there are more than `most`.
std::optional<Ideals> listAllIdeals(const Hypergraph &graph, const Pipeline &pipeline,
                                    const Order &order, double ceiling, int64_t most, Work &work);

/// About `most` ideals in all, around the cuts of a partition whose chunks are runs of the order.
Ideals listIdealsNear(const Hypergraph &graph, const Order &order, std::span<const int> chunkOf,
                      int64_t most, Work &work);

} // namespace gpipe::solver
