// Shrinks a graph without raising its least bottleneck.

#pragma once

#include "Solver/Hypergraph.h"

namespace gpipe::solver {

/// Merges each vertex that, in any partition, could join one neighbour and raise no rank's load.
/// Such a move could empty a chunk or overfill a rank, so these vertices lose their memory, and the
/// result is a relaxation only where chunks may be empty.
Hypergraph contract(Hypergraph graph, const Pipeline &pipeline, Work &work);

/// Removes the free vertices, each of which doubles the number of ideals. Their time is lost, but
/// their neighbours still pay if they are apart. This is a relaxation in the same sense, and each
/// removed vertex maps to a neighbour. Returns nothing if there are none to remove.
std::optional<Hypergraph> removeFreeVertices(Hypergraph graph, const Pipeline &pipeline,
                                             Work &work);

} // namespace gpipe::solver
