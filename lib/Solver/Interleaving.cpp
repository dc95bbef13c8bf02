#include "Solver/Interleaving.h"

#include "Solver/Assignment.h"

#include <algorithm>
#include <utility>

namespace gpipe::solver {
namespace {

/// Gives each chunk the part of its rank's memory that an even share of the graph would need there.
std::vector<Bin> divideMemory(const Hypergraph &graph, const Pipeline &pipeline, double factor) {
  double bytes = 1, held = 0, scratch = 0;
  for (const Vertex &vertex : graph.vertices) {
    bytes += vertex.bytes;
    held += vertex.held;
    scratch += vertex.scratch / graph.size();
  }
  std::vector<double> needs(pipeline.ranks);
  for (const Bin &bin : pipeline.bins)
    needs[bin.rank] += bytes + held * bin.inFlight;
  std::vector<Bin> bins = pipeline.bins;
  for (Bin &bin : bins) {
    double share = (bytes + held * bin.inFlight) / needs[bin.rank];
    bin.memory = factor * (1 + scratch + share * std::max(bin.memory - scratch, 0.0));
  }
  return bins;
}

/// Treats each chunk as a rank. A chunk may have to borrow memory from its rank's others.
std::optional<Chain> cutEvenly(const Hypergraph &graph, const Pipeline &pipeline, const Cuts &cuts,
                               Work &work) {
  for (double factor : {1.0, 1.1, 1.5, kNever}) {
    std::vector<Bin> bins = divideMemory(graph, pipeline, factor);
    // A rough start will do.
    Work none(work, 0);
    if (std::optional<Chain> chain =
            cutCoarseToFine(cuts, 0, cuts.size() - 1, bins, 0, kNever, none)) {
      Work share(work, 0.3);
      evenOut(cuts, bins, 0, bottleneckOf(cuts, bins, *chain), *chain, share);
      return chain;
    }
  }
  return std::nullopt;
}

/// With the rest of the chain fixed, consecutive chunks on different ranks are a plain pipeline
/// whose ranks already have some load. This solves one such pass after another.
class Balancer {
public:
  Balancer(const Hypergraph &graph, const Pipeline &pipeline, const Cuts &cuts, Chain start,
           double bound, Work &work)
      : graph(graph), pipeline(pipeline), cuts(cuts), bound(bound), work(work),
        chain(std::move(start)), current(std::in_place, graph, pipeline, cuts.chunksOf(chain)) {
    constexpr double kUnevenness = 1.15;
    for (const Bin &bin : pipeline.bins)
      mostTime =
          std::max(mostTime, kUnevenness * cuts.time(bin, chain[bin.chunk], chain[bin.chunk + 1]));
  }

  Interleaving run() {
    int step = std::max<int>(std::ssize(pipeline.firstBins) / 2, 1);
    for (bool hasImproved = true; std::exchange(hasImproved, false);)
      for (int first = 0; first + 1 < pipeline.size() && !work.isSpent(); first += step)
        // If one pass cannot free all the memory that is missing, it may free half.
        hasImproved |=
            solvePass(first, 0) || (current->score().overflow > 0 && solvePass(first, 0.5));
    return {current->chunks(), mostTime};
  }

private:
  std::vector<Bin> stagesOfPass(int first, double overflowKept) const {
    bool overflows = current->score().overflow > 0;
    std::vector<Bin> bins;
    for (Bin bin : std::span(pipeline.bins).subspan(first)) {
      if (std::ranges::find(bins, bin.rank, &Bin::rank) != bins.end())
        break;
      int from = chain[bin.chunk], to = chain[bin.chunk + 1];
      Cuts::Usage own = cuts.usage(bin, from, to);
      bin.otherLoad = current->loadOf(bin.rank) - own.time - own.transferTime;
      bin.otherScratch = current->scratchBeside(bin);
      bin.memory +=
          overflowKept * current->overflowOf(bin) - (current->bytesOf(bin.rank) - own.bytes);
      bin.mostTime = overflows ? kNever : std::max(mostTime, cuts.time(bin, from, to));
      bins.push_back(bin);
    }
    return bins;
  }

  bool solvePass(int first, double overflowKept) {
    std::vector<Bin> bins = stagesOfPass(first, overflowKept);
    if (bins.size() < 2 || chain[first] == chain[first + bins.size()])
      return false;
    Score score = current->score();
    double ceiling = score.overflow > 0 ? kNever : score.bottleneck * (1 + kTolerance);
    Work share(work, 0.5);
    std::optional<Chain> pass = cutCoarseToFine(cuts, chain[first], chain[first + bins.size()],
                                                bins, bound, ceiling, share);
    if (!pass)
      return false;
    evenOut(cuts, bins, pipeline.chunkEmphasis(), bottleneckOf(cuts, bins, *pass), *pass, work);

    // A pass takes all its neighbours for other ranks, so the true loads decide.
    Chain next = chain;
    std::ranges::copy(*pass, next.begin() + first);
    if (next == chain)
      return false;
    Assignment assignment(graph, pipeline, cuts.chunksOf(next));
    work.spend(graph.sweep());
    if (!assignment.score().beats(score))
      return false;
    chain = std::move(next);
    current.emplace(std::move(assignment));
    return true;
  }

  const Hypergraph &graph;
  const Pipeline &pipeline;
  const Cuts &cuts;
  double bound;
  Work &work;
  Chain chain;
  std::optional<Assignment> current;
  double mostTime = 0;
};

} // namespace

std::optional<Interleaving> interleave(const Hypergraph &graph, const Pipeline &pipeline,
                                       const Cuts &cuts, double bound, Work &work) {
  std::optional<Chain> chain = cutEvenly(graph, pipeline, cuts, work);
  if (!chain)
    return std::nullopt;
  return Balancer(graph, pipeline, cuts, std::move(*chain), bound, work).run();
}

} // namespace gpipe::solver
