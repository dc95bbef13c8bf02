// Cuts a sequence of units of work into stages.

#pragma once

#include <cstddef>
#include <vector>

namespace gpipe {

struct Chain {
  std::vector<double> work;
  /// Entry `i` is what a cut before unit `i` costs each of the two stages that it separates. There
  /// is one more entry than there are units; the first and the last are 0.
  std::vector<double> cutCosts;
};

struct ChainCuts {
  /// The first unit of each stage.
  std::vector<size_t> starts;
  /// The slowest stage's work and cuts.
  double bottleneck = 0;
};

/// Minimises the bottleneck, exactly. Every stage gets a unit, so there must be enough of them.
ChainCuts cutChain(const Chain &chain, size_t stages);

} // namespace gpipe
