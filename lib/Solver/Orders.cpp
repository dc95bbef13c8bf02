#include "Solver/Orders.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <ranges>
#include <utility>

namespace gpipe::solver {
namespace {

template <typename Keys>
void sortBy(std::vector<int> &vertices, const Keys &keys) {
  std::ranges::stable_sort(vertices, {}, [&](int vertex) { return keys[vertex]; });
}

/// Finishes the deepest branch first, so that short ones, such as the cast of a weight, end up
/// beside their users. A seed other than 0 blurs the depths.
void orderDepthFirst(const Hypergraph &graph, unsigned seed, Order &order) {
  std::vector<int> depth(graph.size());
  for (int vertex = 0; vertex < graph.size(); ++vertex)
    for (int previous : graph.vertices[vertex].before)
      depth[vertex] = std::max(depth[vertex], depth[previous] + 1);
  std::mt19937 random(seed);
  for (int &blurred : depth)
    blurred += seed == 0 ? 0 : static_cast<int>(random() % (4U << seed % 4));

  std::vector<std::vector<int>> before;
  for (const Vertex &vertex : graph.vertices) {
    before.push_back(vertex.before);
    std::ranges::sort(before.back(), {}, [&](int one) { return std::pair(-depth[one], one); });
  }
  std::erase_if(order, [&](int vertex) { return !graph.vertices[vertex].after.empty(); });
  sortBy(order, depth);
  order = postOrder(order, before);
}

/// Advances along all branches at once.
void orderByLevel(const Hypergraph &graph, Order &order) {
  std::vector<int> level(graph.size());
  for (int vertex = graph.size(); vertex-- > 0;)
    for (int next : graph.vertices[vertex].after)
      level[vertex] = std::min(level[vertex], level[next] - 1);
  sortBy(order, level);
}

/// Moves each free vertex to where its nets cross the fewest bytes: just after the median of its
/// neighbours. Those that only touch other free vertices follow them.
void anchorFreeVertices(const Hypergraph &graph, Order &order) {
  std::vector<int> loose;
  std::vector<std::pair<int, bool>> places(graph.size());
  for (int position = 0; position < graph.size(); ++position) {
    bool isFree = graph.vertices[order[position]].isFree();
    places[order[position]] = {isFree ? -1 : position, isFree};
    if (isFree)
      loose.push_back(order[position]);
  }
  if (loose.empty())
    return;

  auto anchor = [&](int vertex) {
    constexpr int kMostEnds = 16;
    std::vector<std::pair<int, double>> pulls;
    double half = 0;
    for (int net : graph.vertices[vertex].nets)
      for (int end : graph.nets[net].ends | std::views::take(kMostEnds))
        if (places[end].first >= 0)
          half += pulls.emplace_back(places[end].first, graph.nets[net].sentBytes).second / 2;
    std::ranges::sort(pulls);
    for (auto [position, bytes] : pulls) {
      places[vertex].first = position;
      if (half -= bytes; half <= 0)
        break;
    }
    return !pulls.empty();
  };
  constexpr int kMostHops = 8;
  for (int hop = 0; hop < kMostHops; ++hop)
    std::erase_if(loose, anchor);
  sortBy(order, places);
}

/// A partition that honours the pins, and is otherwise as near as can be to even cuts of the order.
std::vector<int> guessChunks(const Hypergraph &graph, const Pipeline &pipeline,
                             const Order &order) {
  std::vector<int> chunkOf(graph.size());
  int64_t position = 0;
  int segment = 0, start = 0, furthest = 0;
  for (int number : order) {
    const Vertex &vertex = graph.vertices[number];
    if (std::exchange(segment, vertex.segment) != vertex.segment)
      start = furthest + 1;
    int least = start;
    for (int previous : vertex.before)
      least = std::max(least, chunkOf[previous]);
    int64_t even = position++ * pipeline.size() / graph.size();
    int chunk = vertex.latest;
    for (int other = vertex.latest; other >= least; --other)
      if ((vertex.pinnedRank < 0 || pipeline.bins[other].rank == vertex.pinnedRank) &&
          std::abs(other - even) < std::abs(chunk - even))
        chunk = other;
    furthest = std::max(furthest, chunkOf[number] = chunk);
  }
  return chunkOf;
}

} // namespace

Order makeOrder(const Hypergraph &graph, const Pipeline &pipeline, int number) {
  Order order(graph.size());
  std::iota(order.begin(), order.end(), 0);
  if (number == ByLevel)
    orderByLevel(graph, order);
  else if (number != AsGiven)
    orderDepthFirst(graph, number, order);
  anchorFreeVertices(graph, order);
  order = groupBySegment(graph, std::move(order));
  if (std::ranges::any_of(graph.vertices, [](auto &vertex) { return vertex.pinnedRank >= 0; }))
    sortBy(order, guessChunks(graph, pipeline, order));
  return order;
}

Order groupByChunk(Order order, std::span<const int> chunkOf) {
  sortBy(order, chunkOf);
  return order;
}

Order groupBySegment(const Hypergraph &graph, Order order) {
  if (graph.vertices.back().segment > 0)
    std::ranges::stable_sort(order, {}, [&](int vertex) { return graph.vertices[vertex].segment; });
  return order;
}

std::vector<int> positionsIn(const Order &order) {
  std::vector<int> positions(order.size());
  for (int position = 0; position < std::ssize(order); ++position)
    positions[order[position]] = position;
  return positions;
}

} // namespace gpipe::solver
