#include "Solver/Bounds.h"
#include "Solver/Spine.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace gpipe::solver {
namespace {

/// The least that the transfers cost which break the spine into runs of at most `capacity`.
double leastTransferTime(const Hypergraph &graph, const Pipeline &pipeline, double capacity) {
  Spine spine(graph);
  // By place. A rank pays for a net only once, so each counts at only one.
  std::vector<double> costs(spine.size() + 1), weights = {0};
  for (int step = 0; step < spine.size(); ++step) {
    const Vertex &vertex = graph.vertices[spine.path[step]];
    weights.push_back(weights.back() + vertex.weight);
    for (int number : vertex.nets) {
      const Net &net = graph.nets[number];
      auto reaches = [&](int other) {
        return net.producer == spine.path[step] && other >= 0 && other < spine.size() &&
               std::ranges::binary_search(net.ends, spine.path[other]);
      };
      if (reaches(step + 1) || reaches(step - 1))
        costs[reaches(step + 1) ? step + 1 : step] += pipeline.best.timeOf(net.sentBytes);
    }
  }

  // Each cost gains the least of those before it within reach. The window's costs rise.
  std::deque<int> window = {0};
  for (int place = 1; place <= spine.size(); ++place) {
    while (window.size() > 1 && weights[place] - weights[window.front()] > capacity)
      window.pop_front();
    costs[place] += costs[window.front()];
    while (!window.empty() && costs[window.back()] >= costs[place])
      window.pop_back();
    window.push_back(place);
  }
  return costs.back();
}

double boundByMean(const Hypergraph &graph, const Pipeline &pipeline, double known) {
  double pace = 0, slowest = kNever, fastest = 0;
  for (const Bin &bin : pipeline.firstBins) {
    pace += graph.pace[bin.kind];
    slowest = std::min(slowest, graph.pace[bin.kind]);
    fastest = std::max(fastest, graph.pace[bin.kind]);
  }
  double weight = graph.totalWeight();
  for (const Net &net : graph.nets) {
    double least = kNever;
    for (int kind = 0; kind < pipeline.kinds; ++kind)
      least = std::min(least, net.timeOn(kind) * graph.pace[kind]);
    weight += least;
  }
  double transfers = leastTransferTime(graph, pipeline, fastest * known * (1 + kTolerance));
  return (weight + 2 * slowest * transfers) / pace;
}

/// A vertex's rank either takes each neighbour too, or pays for the nets between the two.
double boundByVertex(const Hypergraph &graph, const Pipeline &pipeline) {
  // By chunk, the next with another kind of device.
  std::vector<int> nextKind(pipeline.size(), pipeline.size());
  for (int chunk = pipeline.size() - 1; chunk > 0; --chunk)
    nextKind[chunk - 1] =
        pipeline.bins[chunk].kind == pipeline.bins[chunk - 1].kind ? nextKind[chunk] : chunk;

  std::vector<double> between(graph.size());
  double bound = 0;
  for (int number = 0; number < graph.size(); ++number) {
    const Vertex &vertex = graph.vertices[number];
    auto forEachNeighbour = [&](auto visit) {
      for (int net : vertex.nets)
        if (const std::vector<int> &ends = graph.nets[net].ends; ends.size() == 2)
          visit(ends[0] == number ? ends[1] : ends[0], graph.nets[net]);
    };
    forEachNeighbour(
        [&](int other, const Net &net) { between[other] += pipeline.best.timeOf(net.sentBytes); });
    double load = kNever;
    for (int chunk = vertex.earliest; chunk <= vertex.latest; chunk = nextKind[chunk])
      load = std::min(load, vertex.time[pipeline.bins[chunk].kind]);
    forEachNeighbour([&](int other, const Net &) {
      load +=
          std::min(std::exchange(between[other], 0), std::ranges::min(graph.vertices[other].time));
    });
    bound = std::max(bound, load);
  }
  return bound;
}

double boundByPins(const Hypergraph &graph, const Pipeline &pipeline) {
  std::vector<double> loads(pipeline.ranks);
  for (const Vertex &vertex : graph.vertices)
    if (vertex.pinnedRank >= 0 || vertex.earliest == vertex.latest) {
      const Bin &bin = pipeline.bins[vertex.earliest];
      loads[bin.rank] += vertex.time[bin.kind];
    }
  return std::ranges::max(loads);
}

} // namespace

double boundByTotals(const Hypergraph &graph, const Pipeline &pipeline, double known) {
  return std::max({boundByMean(graph, pipeline, known), boundByVertex(graph, pipeline),
                   boundByPins(graph, pipeline)});
}

} // namespace gpipe::solver
