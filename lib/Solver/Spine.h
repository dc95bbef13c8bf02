// The heaviest path through a graph, and where all else lies along it.

#pragma once

#include "Solver/Hypergraph.h"

namespace gpipe::solver {

/// Every cut has some first steps of the path before it: their number is the cut's place. That puts
/// their ancestors before it too, and the descendants of the other steps after it.
struct Spine {
  explicit Spine(const Hypergraph &graph);

  int size() const { return static_cast<int>(path.size()); }

  std::vector<int> path;
  /// By vertex: the last step that is an ancestor or itself, or -1; and the first that is a
  /// descendant or itself, or `size()`.
  std::vector<int> follows, precedes;
};

} // namespace gpipe::solver
