// Loads that no partition's bottleneck can be below.

#pragma once

#include "Solver/Hypergraph.h"

namespace gpipe::solver {

/// From the ranks' mean, the heaviest vertex and the pins, with the transfers that they cannot
/// avoid. `known` is the bottleneck of some partition, or `kNever`.
double boundByTotals(const Hypergraph &graph, const Pipeline &pipeline, double known);

/// Raises `bound` towards `known`, for pipelines with one chunk a rank. It cuts the graph's
/// heaviest path exactly, and lets the vertices beside the path divide as finely as they like.
double boundBySpine(const Hypergraph &graph, const Pipeline &pipeline, double bound, double known,
                    Work &work);

} // namespace gpipe::solver
