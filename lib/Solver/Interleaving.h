// Cuts a linear order for a pipeline in which ranks have several chunks.

#pragma once

#include "Solver/Chains.h"

namespace gpipe::solver {

struct Interleaving {
  std::vector<int> chunkOf;
  /// What a chunk's time may be for the chunks to count as even.
  double mostTime;
};

/// Starts from even chunks, and then balances the ranks' totals, which cannot beat `bound`. The
/// result may overflow memory.
std::optional<Interleaving> interleave(const Hypergraph &graph, const Pipeline &pipeline,
                                       const Cuts &cuts, double bound, Work &work);

} // namespace gpipe::solver
