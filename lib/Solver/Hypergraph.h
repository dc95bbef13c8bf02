// A cost graph in the solver's form: acyclic, with tensors and shared items alike as nets.

#pragma once

#include "Solver/Pipeline.h"

#include <span>

namespace gpipe::solver {

/// Nodes that go to one chunk.
struct Vertex {
  std::vector<double> time;
  double bytes = 0, held = 0, scratch = 0;
  int pinnedRank = -1;
  /// How many of the required cuts come before it.
  int segment = 0;
  /// Its work in a unit that all kinds of device share: the least of `time` times `pace`.
  double weight = 0;
  /// The chunks that the pins, the required cuts and the need to fill the others leave it.
  int earliest = 0, latest = std::numeric_limits<int>::max();
  /// Sorted. `before` and `after` are its neighbours in the partial order.
  std::vector<int> nets, before, after;

  /// Whether the partial order says nothing of it.
  bool isFree() const { return before.empty() && after.empty(); }
};

struct Net {
  /// Or -1, for a shared item.
  int producer = -1;
  /// At least two vertices, sorted, and the producer among them.
  std::vector<int> ends;
  double sentBytes = 0;
  /// What each rank with an end pays, even if it has them all.
  double bytes = 0;
  std::vector<double> time;

  double timeOn(int kind) const { return time.empty() ? 0 : time[kind]; }
};

struct Hypergraph {
  int size() const { return static_cast<int>(vertices.size()); }
  /// The work of one sweep over it.
  int64_t sweep() const { return 8 * (std::ssize(vertices) + std::ssize(nets)); }
  double totalWeight() const;

  /// Numbered by segment, and then topologically.
  std::vector<Vertex> vertices;
  std::vector<Net> nets;
  /// By node of the problem.
  std::vector<int> vertexOf;
  /// By kind: the weight that a device can finish in a unit of time, at most.
  std::vector<double> pace;
};

/// By node, the least of the nodes that cycles of ordering tensors tie it to.
std::vector<int> findInseparable(const CostGraph &graph);

/// Returns nothing if the order, the pins and the required cuts contradict each other.
std::optional<Hypergraph> buildHypergraph(const CostGraph &graph, const Pipeline &pipeline);

/// Merges each vertex into its leader, which leads itself and whose chunks it may then take. That
/// must not close a cycle.
Hypergraph mergeVertices(const Hypergraph &graph, std::span<const int> leaderOf,
                         const Pipeline &pipeline);

/// The vertices that `roots` reach, each after all that it reaches, cycles aside.
std::vector<int> postOrder(std::span<const int> roots,
                           const std::vector<std::vector<int>> &neighbours);

} // namespace gpipe::solver
