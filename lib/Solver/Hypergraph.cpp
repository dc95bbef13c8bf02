#include "Solver/Hypergraph.h"

#include "Solver/Spine.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>
#include <ranges>
#include <utility>

namespace gpipe::solver {
namespace {

void sortUnique(std::vector<int> &numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
}

void addTimes(std::vector<double> &sum, const std::vector<double> &times) {
  for (size_t kind = 0; kind < std::min(sum.size(), times.size()); ++kind)
    sum[kind] += times[kind];
}

/// A vertex for each node, as yet in no order and with nets of any size.
Hypergraph transcribe(const CostGraph &graph, const Pipeline &pipeline) {
  Hypergraph result;
  std::vector<int> cuts = graph.cutsBefore;
  std::erase(cuts, 0);
  sortUnique(cuts);
  result.pace.resize(pipeline.kinds);
  for (const CostGraph::Node &node : graph.nodes) {
    int number = result.size();
    result.vertexOf.push_back(number);
    result.vertices.push_back(
        {node.time, static_cast<double>(node.bytes), static_cast<double>(node.heldBytes),
         static_cast<double>(node.scratchBytes), node.pinnedRank,
         static_cast<int>(std::ranges::upper_bound(cuts, number) - cuts.begin())});
    addTimes(result.pace, node.time);
  }
  for (double &pace : result.pace)
    pace = std::isnormal(pace) ? 1 / pace : 1;

  for (const CostGraph::Tensor &tensor : graph.tensors) {
    if (tensor.orders)
      std::ranges::copy(tensor.consumers,
                        std::back_inserter(result.vertices[tensor.producer].after));
    if (tensor.bytes == 0)
      continue;
    result.nets.push_back({tensor.producer, tensor.consumers, tensor.bytes});
    result.nets.back().ends.push_back(tensor.producer);
  }
  for (const CostGraph::Shared &shared : graph.shared)
    if (!shared.users.empty())
      result.nets.push_back(
          {-1, shared.users, shared.syncBytes, static_cast<double>(shared.bytes), shared.time});
  return result;
}

/// Numbers the groups by segment and topologically, and otherwise as their leaders are.
std::vector<int> numberGroups(const Hypergraph &graph, std::span<const int> leaderOf) {
  std::vector<std::vector<int>> after(graph.size());
  std::vector<int> waits(graph.size());
  for (int vertex = 0; vertex < graph.size(); ++vertex)
    for (int next : graph.vertices[vertex].after)
      if (leaderOf[next] != leaderOf[vertex]) {
        after[leaderOf[vertex]].push_back(leaderOf[next]);
        ++waits[leaderOf[next]];
      }

  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int vertex = 0; vertex < graph.size(); ++vertex)
    if (leaderOf[vertex] == vertex && waits[vertex] == 0)
      ready.push(vertex);
  std::vector<int> numberOf(graph.size());
  for (int number = 0; !ready.empty(); ++number) {
    int leader = ready.top();
    ready.pop();
    numberOf[leader] = number;
    for (int next : after[leader])
      if (--waits[next] == 0)
        ready.push(next);
  }
  for (int vertex = 0; vertex < graph.size(); ++vertex)
    numberOf[vertex] = numberOf[leaderOf[vertex]];
  return numberOf;
}

/// Sweeps the vertices from one end, and gives each the first chunk from that end that it may take.
/// Where there is none, that is the one past the other end.
template <typename Vertices>
void limitChunks(Hypergraph &graph, Vertices &&vertices, const Pipeline &pipeline,
                 int Vertex::*limit, std::vector<int> Vertex::*neighbours, int start, int step) {
  auto further = [&](int one, int other) {
    return step > 0 ? std::max(one, other) : std::min(one, other);
  };
  int segment = vertices.front().segment, furthest = start;
  for (Vertex &vertex : vertices) {
    if (vertex.segment != segment)
      start = furthest + step;
    segment = vertex.segment;
    int chunk = further(start, vertex.*limit);
    for (int neighbour : vertex.*neighbours)
      chunk = further(chunk, graph.vertices[neighbour].*limit);
    while (vertex.pinnedRank >= 0 && chunk >= 0 && chunk < pipeline.size() &&
           pipeline.bins[chunk].rank != vertex.pinnedRank)
      chunk += step;
    vertex.*limit = chunk;
    furthest = further(furthest, chunk);
  }
}

void limitChunks(Hypergraph &graph, const Pipeline &pipeline) {
  limitChunks(graph, graph.vertices, pipeline, &Vertex::earliest, &Vertex::before, 0, 1);
  limitChunks(graph, std::views::reverse(graph.vertices), pipeline, &Vertex::latest, &Vertex::after,
              pipeline.size() - 1, -1);
}

/// Only vertices that are not a step's ancestors can fill the chunks after it, and likewise before.
void leaveSomeForEveryChunk(Hypergraph &graph, const Pipeline &pipeline) {
  Spine spine(graph);
  std::vector<int> ancestors(spine.size() + 1), notDescendants(spine.size() + 1);
  for (int vertex = 0; vertex < graph.size(); ++vertex) {
    ++ancestors[spine.precedes[vertex]];
    ++notDescendants[spine.follows[vertex] + 1];
  }
  for (int step = 0, later = graph.size(), earlier = 0; step < spine.size(); ++step) {
    Vertex &vertex = graph.vertices[spine.path[step]];
    vertex.earliest = std::max(vertex.earliest, pipeline.size() - 1 - (later -= ancestors[step]));
    vertex.latest = std::min(vertex.latest, earlier += notDescendants[step]);
  }
  limitChunks(graph, pipeline);
}

} // namespace

double Hypergraph::totalWeight() const {
  double total = 0;
  for (const Vertex &vertex : vertices)
    total += vertex.weight;
  return total;
}

std::vector<int> postOrder(std::span<const int> roots,
                           const std::vector<std::vector<int>> &neighbours) {
  std::vector<int> order, path, visits(neighbours.size(), -1);
  auto enter = [&](int vertex) {
    if (visits[vertex] >= 0)
      return;
    visits[vertex] = 0;
    path.push_back(vertex);
  };
  for (int root : roots)
    for (enter(root); !path.empty();) {
      int vertex = path.back();
      if (visits[vertex] < std::ssize(neighbours[vertex])) {
        enter(neighbours[vertex][visits[vertex]++]);
        continue;
      }
      order.push_back(vertex);
      path.pop_back();
    }
  return order;
}

// Kosaraju's algorithm for strongly connected components.
std::vector<int> findInseparable(const CostGraph &graph) {
  size_t nodes = graph.nodes.size();
  std::vector<std::vector<int>> before(nodes), after(nodes);
  for (const CostGraph::Tensor &tensor : graph.tensors)
    for (int consumer : tensor.consumers)
      if (tensor.orders) {
        before[consumer].push_back(tensor.producer);
        after[tensor.producer].push_back(consumer);
      }
  std::vector<int> all(nodes), leaderOf(nodes, -1), members;
  std::iota(all.begin(), all.end(), 0);
  std::vector<int> finished = postOrder(all, after);
  for (int root : std::views::reverse(finished)) {
    if (leaderOf[root] >= 0)
      continue;
    members = {leaderOf[root] = root};
    for (size_t index = 0; index < members.size(); ++index)
      for (int previous : before[members[index]])
        if (leaderOf[previous] < 0) {
          leaderOf[previous] = root;
          members.push_back(previous);
        }
    int least = std::ranges::min(members);
    for (int member : members)
      leaderOf[member] = least;
  }
  return leaderOf;
}

Hypergraph mergeVertices(const Hypergraph &graph, std::span<const int> leaderOf,
                         const Pipeline &pipeline) {
  std::vector<int> numberOf = numberGroups(graph, leaderOf);
  Hypergraph result{.pace = graph.pace};
  result.vertices.resize(std::ranges::max(numberOf) + 1, {std::vector<double>(pipeline.kinds)});
  for (int vertex : graph.vertexOf)
    result.vertexOf.push_back(numberOf[vertex]);

  for (int number = 0; number < graph.size(); ++number) {
    const Vertex &part = graph.vertices[number];
    Vertex &whole = result.vertices[numberOf[number]];
    addTimes(whole.time, part.time);
    whole.bytes += part.bytes;
    whole.held += part.held;
    whole.scratch = std::max(whole.scratch, part.scratch);
    whole.pinnedRank = std::max(whole.pinnedRank, part.pinnedRank);
    if (leaderOf[number] == number) {
      whole.segment = part.segment;
      whole.earliest = part.earliest;
      whole.latest = part.latest;
    }
    for (int next : part.after)
      if (numberOf[next] != numberOf[number])
        whole.after.push_back(numberOf[next]);
  }

  for (Net net : graph.nets) {
    for (int &end : net.ends)
      end = numberOf[end];
    sortUnique(net.ends);
    if (net.ends.size() == 1) {
      addTimes(result.vertices[net.ends.front()].time, net.time);
      result.vertices[net.ends.front()].bytes += net.bytes;
      continue;
    }
    if (net.producer >= 0)
      net.producer = numberOf[net.producer];
    for (int end : net.ends)
      result.vertices[end].nets.push_back(static_cast<int>(result.nets.size()));
    result.nets.push_back(std::move(net));
  }

  for (int number = 0; number < result.size(); ++number) {
    Vertex &vertex = result.vertices[number];
    sortUnique(vertex.after);
    for (int next : vertex.after)
      result.vertices[next].before.push_back(number);
    vertex.weight = kNever;
    for (int kind = 0; kind < pipeline.kinds; ++kind)
      vertex.weight = std::min(vertex.weight, vertex.time[kind] * result.pace[kind]);
  }
  limitChunks(result, pipeline);
  return result;
}

std::optional<Hypergraph> buildHypergraph(const CostGraph &graph, const Pipeline &pipeline) {
  Hypergraph nodes = transcribe(graph, pipeline);
  std::vector<int> leaderOf = findInseparable(graph), rankOf(nodes.size(), -1);
  for (int node = 0; node < nodes.size(); ++node) {
    const Vertex &vertex = nodes.vertices[node];
    for (int next : vertex.after)
      if (nodes.vertices[next].segment < vertex.segment)
        return std::nullopt;
    if (vertex.pinnedRank < 0)
      continue;
    int other = std::exchange(rankOf[leaderOf[node]], vertex.pinnedRank);
    if (other >= 0 && other != vertex.pinnedRank)
      return std::nullopt;
  }
  Hypergraph result = mergeVertices(nodes, leaderOf, pipeline);
  if (!pipeline.bins.front().mayBeEmpty)
    leaveSomeForEveryChunk(result, pipeline);
  auto hasChunk = [](const Vertex &vertex) { return vertex.earliest <= vertex.latest; };
  if (!std::ranges::all_of(result.vertices, hasChunk))
    return std::nullopt;
  return result;
}

} // namespace gpipe::solver
