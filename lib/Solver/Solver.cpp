// Decides which searches and bounds to run, and how much work each gets.

#include "Solver/Assignment.h"
#include "Solver/Bounds.h"
#include "Solver/Contraction.h"
#include "Solver/Interleaving.h"
#include "formats/Error.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gpipe {
namespace solver {
namespace {

/// About what it takes to make one cut and to search from it.
constexpr int64_t kWorkACut = 250;
/// These keep the memory of a search to some hundred megabytes.
constexpr int64_t kMostCuts = 1 << 19, kMostCrossings = 1 << 24;

void validate(const PartitionProblem &problem) {
  auto require = [](bool holds, const char *what) {
    if (!holds)
      throw Error("the partition problem has ", what);
  };
  const CostGraph &graph = problem.graph;
  auto isAmount = [](double amount) { return std::isfinite(amount) && amount >= 0; };
  auto isNode = [&](int node) { return node >= 0 && node < std::ssize(graph.nodes); };
  require(!problem.chunks.empty(), "no chunks");
  int kinds = 0;
  for (const Chunk &chunk : problem.chunks) {
    require(chunk.rank >= 0 && chunk.rank < std::ssize(problem.memory) && chunk.deviceKind >= 0 &&
                isAmount(chunk.inFlight) && isAmount(chunk.latency) && isAmount(chunk.timePerByte),
            "an invalid chunk");
    kinds = std::max(kinds, chunk.deviceKind + 1);
  }
  auto areTimes = [&](const std::vector<double> &times) {
    return std::ssize(times) >= kinds && std::ranges::all_of(times, isAmount);
  };
  for (const CostGraph::Node &node : graph.nodes)
    require(areTimes(node.time) && std::min({node.bytes, node.heldBytes, node.scratchBytes}) >= 0,
            "an invalid node");
  for (const CostGraph::Tensor &tensor : graph.tensors)
    require(isNode(tensor.producer) && std::ranges::all_of(tensor.consumers, isNode) &&
                isAmount(tensor.bytes),
            "an invalid tensor");
  for (const CostGraph::Shared &shared : graph.shared)
    require(std::ranges::all_of(shared.users, isNode) && shared.bytes >= 0 &&
                (shared.time.empty() || areTimes(shared.time)) && isAmount(shared.syncBytes),
            "an invalid shared item");
  require(std::ranges::all_of(graph.cutsBefore, isNode), "a cut before no node");
}

/// Whether there are plainly too few vertices, or too little memory.
bool stateOverflows(const Hypergraph &graph, const Pipeline &pipeline) {
  double memory = 0, largest = 0, inFlight = kNever, needed = 0;
  for (const Bin &bin : pipeline.firstBins) {
    memory += bin.memory;
    largest = std::max(largest, bin.memory);
  }
  for (const Bin &bin : pipeline.bins)
    inFlight = std::min(inFlight, bin.inFlight);
  for (const Vertex &vertex : graph.vertices) {
    double bytes = vertex.bytes + vertex.held * inFlight;
    if (bytes + vertex.scratch > largest)
      return true;
    needed += bytes;
  }
  return needed > memory * (1 + kTolerance) ||
         (graph.size() < pipeline.size() && !pipeline.bins.front().mayBeEmpty);
}

class Search {
public:
  Search(const Hypergraph &graph, const Pipeline &pipeline, Work &work)
      : graph(graph), pipeline(pipeline), work(work),
        bound(boundByTotals(graph, pipeline, kNever)) {}

  std::optional<Partition> run() {
    if (pipeline.isInterleaved())
      searchInterleaved();
    else
      searchPlain();
    if (!hasAnswer())
      return std::nullopt;

    bound = std::max(bound, boundByTotals(graph, pipeline, best.bottleneck));
    bool isExact = isSettled() || std::ranges::all_of(graph.vertices, [](const Vertex &vertex) {
                     return vertex.earliest == vertex.latest;
                   });
    Partition partition{{}, best.bottleneck, isExact ? best.bottleneck : bound, isExact};
    for (int vertex : graph.vertexOf)
      partition.chunkOf.push_back(chunkOf[vertex]);
    return partition;
  }

private:
  bool hasAnswer() const { return best.overflow == 0; }
  bool isSettled() const { return bound >= target(); }
  /// The most that a better partition's bottleneck can be.
  double target() const { return hasAnswer() ? best.bottleneck * (1 - kTolerance) : kNever; }

  void consider(std::vector<int> chunks) {
    Assignment assignment(graph, pipeline, std::move(chunks));
    work.spend(graph.sweep());
    if (Score score = assignment.score(); score.beats(best)) {
      best = score;
      chunkOf = assignment.chunks();
    }
  }

  void considerImproved(std::vector<int> chunks, double mostTime, Work &share) {
    Assignment assignment(graph, pipeline, std::move(chunks));
    share.spend(graph.sweep());
    assignment.improve(mostTime, share);
    consider(assignment.chunks());
  }

  /// Nothing if the order keeps too many tensors alive to list them at each cut.
  std::optional<Order> orderOf(const Hypergraph &which, int number, Work &share) const {
    share.spend(3 * which.sweep());
    Order order = makeOrder(which, pipeline, number);
    if (Cuts::countCrossings(which, order) > kMostCrossings)
      return std::nullopt;
    return order;
  }

  void searchInterleaved() {
    constexpr int kOrders = 6;
    for (int number = 0; number < kOrders && (number == 0 || !work.isSpent()); ++number) {
      std::optional<Order> order = orderOf(graph, number, work);
      if (!order)
        continue;
      Cuts cuts(graph, pipeline, std::move(*order), {}, work);
      std::optional<Interleaving> found;
      {
        Work share(work, 0.8);
        found = interleave(graph, pipeline, cuts, bound, share);
      }
      if (found)
        considerImproved(std::move(found->chunkOf), found->mostTime, work);
    }
  }

  void searchPlain() {
    // Evening out comes last, but must not go without.
    Work finish(work, 0.15);
    for (int number : {DepthFirst, AsGiven})
      if (Work share(work, 0.4); std::optional<Order> order = orderOf(graph, number, share))
        cutAlong(std::move(*order), share);
    if (!isSettled())
      prove();
    explore();
    if (hasAnswer())
      polish(finish);
  }

  void cutAlong(Order order, Work &share) {
    Cuts cuts(graph, pipeline, std::move(order), {}, share);
    if (std::optional<Chain> chain =
            cutCoarseToFine(cuts, 0, cuts.size() - 1, pipeline.bins, bound, target(), share))
      consider(cuts.chunksOf(*chain));
  }

  /// Raises the bound, and finds the optimum if the graph has few enough ideals.
  void prove() {
    Hypergraph contracted = [&] {
      Work share(work, 0.1);
      return contract(graph, pipeline, share);
    }();
    if (Work share(work, 0.5); hasAnswer()) {
      bound = std::max(bound, boundByTotals(contracted, pipeline, best.bottleneck));
      bound = boundBySpine(contracted, pipeline, bound, best.bottleneck, share);
    }

    // Each graph here has fewer ideals than the one before, and says less.
    bool isSolved = contracted.size() < graph.size() && solveExactly(contracted);
    if (isSolved || contracted.size() == graph.size())
      isSolved |= solveExactly(graph);
    if (isSolved || isSettled())
      return;
    if (std::optional<Hypergraph> tied = removeFreeVertices(std::move(contracted), pipeline, work))
      solveExactly(*tied);
  }

  /// Searches all ideals of the graph or of a relaxation. Returns whether it got through them.
  bool solveExactly(const Hypergraph &which) {
    Work share(work, 0.7);
    std::vector<Bin> bins = pipeline.bins;
    for (Bin &bin : bins)
      bin.mayBeEmpty |= &which != &graph;
    std::optional<Order> order =
        isSettled() || share.isSpent() ? std::nullopt : orderOf(which, DepthFirst, share);
    if (!order)
      return false;
    double ceiling = target();
    std::optional<Ideals> ideals = listAllIdeals(which, pipeline, *order, ceiling,
                                                 affordableCuts(which, *order, share), share);
    if (!ideals)
      return false;
    Cuts cuts(which, pipeline, std::move(*order), *ideals, share);
    std::optional<Chain> chain =
        minimiseBottleneck(cuts, cutsBetween(0, cuts.size() - 1), bins, bound, ceiling, share);
    if (!chain) {
      if (!share.isSpent())
        bound = hasAnswer() ? best.bottleneck : kNever;
      return !share.isSpent();
    }

    bound = std::max(bound, bottleneckOf(cuts, bins, *chain));
    std::vector<int> found = cuts.chunksOf(*chain), chunks(graph.size());
    for (size_t node = 0; node < graph.vertexOf.size(); ++node)
      chunks[graph.vertexOf[node]] = found[which.vertexOf[node]];
    // A relaxation's answer may break a constraint, so only its order is kept.
    if (&which == &graph)
      consider(std::move(chunks));
    else if (std::optional<Order> base = orderOf(graph, DepthFirst, share))
      cutAlong(groupBySegment(graph, groupByChunk(std::move(*base), chunks)), share);
    return true;
  }

  static int64_t affordableCuts(const Hypergraph &which, const Order &order, const Work &share) {
    int64_t crossingsACut = 1 + Cuts::countCrossings(which, order) / which.size();
    return std::min({share.left() / (kWorkACut + 8 * crossingsACut), kMostCuts,
                     kMostCrossings / crossingsACut});
  }

  /// Tries other orders, and the ideals around the best cuts in each, until they stop helping.
  void explore() {
    constexpr int kPatience = 24;
    for (int number = 0, idle = 0; idle < kPatience && !isSettled() && !work.isSpent(); ++number) {
      double before = target();
      if (std::optional<Order> order = orderOf(graph, number, work)) {
        if (number > AsGiven)
          cutAlong(*order, work);
        if (hasAnswer() && !work.isSpent())
          searchNearby(groupByChunk(std::move(*order), chunkOf));
      }
      idle = target() < before ? 0 : idle + 1;
    }
  }

  void searchNearby(Order order) {
    Work share(work, 0.5);
    constexpr int64_t kMostIdealsACut = 1024;
    int64_t most =
        std::min(affordableCuts(graph, order, share) / 2, kMostIdealsACut * pipeline.size());
    Ideals ideals = listIdealsNear(graph, order, chunkOf, most, share);
    Cuts cuts(graph, pipeline, std::move(order), ideals, share);
    std::optional<Chain> chain = minimiseBottleneck(cuts, cutsBetween(0, cuts.size() - 1),
                                                    pipeline.bins, bound, target(), share);
    considerImproved(chain ? cuts.chunksOf(*chain) : chunkOf, kNever, share);
  }

  /// Evens out the chunks that are not the bottleneck.
  void polish(Work &share) {
    std::optional<Order> order = orderOf(graph, DepthFirst, share);
    if (!order)
      return;
    Cuts cuts(graph, pipeline, groupByChunk(std::move(*order), chunkOf), {}, share);
    // Without ideals, a cut's number is that of the vertices before it.
    Chain chain(pipeline.size() + 1);
    for (int chunk : chunkOf)
      ++chain[chunk + 1];
    std::partial_sum(chain.begin(), chain.end(), chain.begin());
    {
      Work shifts(share, 0.7);
      evenOut(cuts, pipeline.bins, 0, bottleneckOf(cuts, pipeline.bins, chain), chain, shifts);
    }
    considerImproved(cuts.chunksOf(chain), kNever, share);
  }

  const Hypergraph &graph;
  const Pipeline &pipeline;
  Work &work;
  double bound;
  Score best;
  std::vector<int> chunkOf;
};

/// Merges runs of neighbours in an order, until it has few enough crossings to search. That takes a
/// graph that keeps thousands of tensors alive, as a long recurrence does.
std::optional<Hypergraph> coarsen(const Hypergraph &graph, const Pipeline &pipeline) {
  Order order = makeOrder(graph, pipeline, DepthFirst);
  int64_t crossings = Cuts::countCrossings(graph, order);
  if (crossings <= kMostCrossings)
    return std::nullopt;
  auto limitsOf = [&](int number) {
    const Vertex &vertex = graph.vertices[number];
    return std::tuple(vertex.segment, vertex.pinnedRank, vertex.earliest, vertex.latest);
  };
  int64_t longestRun =
      std::min<int64_t>(8 * crossings / kMostCrossings, graph.size() / pipeline.size() / 4);
  std::vector<int> leaderOf(graph.size());
  for (int leader = order.front(), length = 0; int vertex : order) {
    if (length >= longestRun || limitsOf(vertex) != limitsOf(leader)) {
      leader = vertex;
      length = 0;
    }
    leaderOf[vertex] = leader;
    ++length;
  }
  Hypergraph coarse = mergeVertices(graph, leaderOf, pipeline);
  return coarse.size() < graph.size() ? std::optional(std::move(coarse)) : std::nullopt;
}

std::optional<Partition> solve(const Hypergraph &graph, const Pipeline &pipeline, double effort) {
  if (stateOverflows(graph, pipeline))
    return std::nullopt;
  // It grows with the graph, so that a long model is searched as well as a short one.
  constexpr double kBaseWork = 30e6, kWorkAVertex = 70e3, kMostEffort = 1e6;
  Work work(static_cast<int64_t>(std::clamp(effort, 0.0, kMostEffort) *
                                 (kBaseWork + kWorkAVertex * graph.size())));
  std::optional<Partition> partition = Search(graph, pipeline, work).run();
  std::optional<Hypergraph> coarse = partition ? std::nullopt : coarsen(graph, pipeline);
  if (coarse)
    partition = solve(*coarse, pipeline, effort);
  if (coarse && partition) {
    // What it proved holds only for the merged graph.
    partition->lowerBound = boundByTotals(graph, pipeline, partition->bottleneck);
    partition->isExact = false;
  }
  return partition;
}

} // namespace
} // namespace solver

std::optional<Partition> solvePartition(const PartitionProblem &problem) {
  solver::validate(problem);
  if (problem.graph.nodes.empty())
    return problem.fillsEveryChunk ? std::nullopt : std::optional(Partition{.isExact = true});
  solver::Pipeline pipeline(problem);
  std::optional<solver::Hypergraph> graph = solver::buildHypergraph(problem.graph, pipeline);
  return graph ? solver::solve(*graph, pipeline, problem.effort) : std::nullopt;
}

} // namespace gpipe
