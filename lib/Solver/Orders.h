// Linear orders of a graph's vertices, along which to cut.

#pragma once

#include "Solver/Hypergraph.h"

namespace gpipe::solver {

/// The vertices, by segment and then topologically.
using Order = std::vector<int>;

/// The first orders of an endless series. The rest are depth-first, with branches shuffled.
enum OrderNumber : uint8_t { DepthFirst, AsGiven, ByLevel };

/// Some cuts of the order honour the pins.
Order makeOrder(const Hypergraph &graph, const Pipeline &pipeline, int number);

/// The nearest order of which a partition's chunks are runs.
Order groupByChunk(Order order, std::span<const int> chunkOf);

Order groupBySegment(const Hypergraph &graph, Order order);

std::vector<int> positionsIn(const Order &order);

} // namespace gpipe::solver
