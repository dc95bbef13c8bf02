#include "Solver/Contraction.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

namespace gpipe::solver {
namespace {

/// Whether the order lets `mover` take the chunk of `target`, wherever that is.
bool canFollow(const Hypergraph &graph, int mover, int target) {
  const Vertex &from = graph.vertices[mover], &to = graph.vertices[target];
  auto isImplied = [&](std::vector<int> Vertex::*side) {
    if (std::ranges::binary_search(to.*side, mover))
      return true;
    return std::ranges::all_of(from.*side, [&](int neighbour) {
      return neighbour == target || std::ranges::binary_search(to.*side, neighbour);
    });
  };
  return from.segment == to.segment && isImplied(&Vertex::before) && isImplied(&Vertex::after);
}

/// Whether both ranks save at least what the move can cost them. They save the nets that only these
/// two have. The most that either takes on is the mover's time and its nets that the target lacks.
bool paysToFollow(const Hypergraph &graph, const Pipeline &pipeline, int mover, int target) {
  double saved = 0, added = std::ranges::max(graph.vertices[mover].time);
  for (int number : graph.vertices[mover].nets) {
    const Net &net = graph.nets[number];
    bool hasTarget = std::ranges::binary_search(net.ends, target);
    if (hasTarget && net.ends.size() == 2)
      saved += pipeline.best.timeOf(net.sentBytes);
    else if (pipeline.best != pipeline.worst)
      return false; // The move could change the link over which a third rank pays.
    else if (!hasTarget)
      added += pipeline.worst.timeOf(net.sentBytes) +
               (net.time.empty() ? 0 : std::ranges::max(net.time));
  }
  return added <= saved;
}

std::optional<int> findTarget(const Hypergraph &graph, const Pipeline &pipeline, int mover) {
  constexpr size_t kMostNeighbours = 16;
  const Vertex &vertex = graph.vertices[mover];
  if (vertex.pinnedRank >= 0 || vertex.nets.size() > kMostNeighbours)
    return std::nullopt;
  auto suits = [&](int target) {
    return target != mover && paysToFollow(graph, pipeline, mover, target) &&
           canFollow(graph, mover, target);
  };
  for (int net : vertex.nets)
    for (int end : graph.nets[net].ends | std::views::take(3))
      if (suits(end))
        return end;
  for (const std::vector<int> *side : {&vertex.before, &vertex.after})
    if (side->size() == 1 && suits(side->front()))
      return side->front();
  return std::nullopt;
}

/// Takes a vertex out of its nets, and joins its closest neighbours by a new one. If two of those
/// are apart, the rank of each pays for one of the old nets, wherever the vertex is.
std::optional<int> bypass(Hypergraph &graph, const Pipeline &pipeline, int vertex) {
  std::map<int, double> bytesTo;
  for (int number : graph.vertices[vertex].nets) {
    Net &net = graph.nets[number];
    std::erase(net.ends, vertex);
    if (net.ends.size() == 1)
      bytesTo[net.ends.front()] += net.sentBytes;
    if (net.producer == vertex) {
      net.producer = -1;
      net.sentBytes = 0;
    }
    if (net.ends.empty())
      net = {.ends = {vertex}};
  }
  if (bytesTo.empty())
    return std::nullopt;

  auto [closest, most] = *std::ranges::max_element(bytesTo, {}, [](auto to) { return to.second; });
  Net joint{.sentBytes = most};
  for (auto [neighbour, bytes] : bytesTo)
    if (bytes >= most / 2) {
      joint.ends.push_back(neighbour);
      joint.sentBytes = std::min(joint.sentBytes, bytes);
    }
  // Over links that differ, it could be charged for a dearer one than the old nets were.
  if (pipeline.best == pipeline.worst) {
    for (int end : joint.ends)
      graph.vertices[end].nets.push_back(static_cast<int>(graph.nets.size()));
    graph.nets.push_back(std::move(joint));
  }
  return closest;
}

} // namespace

std::optional<Hypergraph> removeFreeVertices(Hypergraph graph, const Pipeline &pipeline,
                                             Work &work) {
  work.spend(8 * graph.sweep());
  auto stays = [](const Vertex &vertex) { return !vertex.isFree() || vertex.pinnedRank >= 0; };
  auto kept = std::ranges::find_if(graph.vertices, stays);
  if (kept == graph.vertices.end() || std::ranges::all_of(graph.vertices, stays))
    return std::nullopt;

  std::vector<int> leaderOf(graph.size());
  std::iota(leaderOf.begin(), leaderOf.end(), 0);
  for (int number = 0; number < graph.size(); ++number)
    if (Vertex &vertex = graph.vertices[number]; !stays(vertex)) {
      leaderOf[number] = bypass(graph, pipeline, number).value_or(kept - graph.vertices.begin());
      vertex = {};
    }
  // A leader that was removed in its turn has a higher number.
  for (int number = graph.size(); number-- > 0;)
    leaderOf[number] = leaderOf[leaderOf[number]];
  return mergeVertices(graph, leaderOf, pipeline);
}

Hypergraph contract(Hypergraph graph, const Pipeline &pipeline, Work &work) {
  while (!work.isSpent()) {
    work.spend(8 * graph.sweep());
    std::vector<int> leaderOf(graph.size());
    std::iota(leaderOf.begin(), leaderOf.end(), 0);
    // A vertex that has been joined is no longer what was judged, so it waits for the next round.
    std::vector<bool> isJoined(graph.size());
    for (int mover = 0; mover < graph.size(); ++mover) {
      std::optional<int> target =
          isJoined[mover] ? std::nullopt : findTarget(graph, pipeline, mover);
      if (!target)
        continue;
      leaderOf[mover] = leaderOf[*target];
      isJoined[leaderOf[mover]] = true;
      Vertex &vertex = graph.vertices[mover];
      vertex.bytes = vertex.held = vertex.scratch = 0;
      for (int net : vertex.nets)
        graph.nets[net].bytes = 0;
    }
    if (std::ranges::count(isJoined, true) == 0)
      break;
    graph = mergeVertices(graph, leaderOf, pipeline);
  }
  return graph;
}

} // namespace gpipe::solver
