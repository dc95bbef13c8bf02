#include "Solver/Assignment.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace gpipe::solver {

bool Score::beats(const Score &other) const {
  // Far below the tolerance, so that many even trades cannot add up to a loss.
  constexpr double kRounding = 1e-13;
  if (overflow != other.overflow)
    return overflow < other.overflow;
  if (bottleneck < other.bottleneck * (1 - kTolerance / 2))
    return true;
  return bottleneck <= other.bottleneck * (1 + kRounding) &&
         spread < other.spread * (1 - kTolerance);
}

Assignment::Assignment(const Hypergraph &graph, const Pipeline &pipeline, std::vector<int> chunks)
    : graph(graph), pipeline(pipeline), chunkOf(std::move(chunks)), ranks(pipeline.ranks),
      states(pipeline.size()), charges(pipeline.ranks, -1) {
  for (int vertex = 0; vertex < graph.size(); ++vertex) {
    countVertex(vertex, 1);
    states[chunkOf[vertex]].segment = graph.vertices[vertex].segment;
  }
  for (const Net &net : graph.nets)
    countNet(net, 1);
  for (const Bin &bin : pipeline.bins) {
    ranks[bin.rank].chunks.push_back(bin.chunk);
    if (bin.chunk > 0 && states[bin.chunk].vertices == 0)
      states[bin.chunk].segment = states[bin.chunk - 1].segment;
  }
}

void Assignment::countVertex(int number, int sign) {
  const Vertex &vertex = graph.vertices[number];
  const Bin &bin = pipeline.bins[chunkOf[number]];
  ChunkState &state = states[bin.chunk];
  ranks[bin.rank].load += sign * vertex.time[bin.kind];
  ranks[bin.rank].bytes += sign * vertex.bytes;
  state.vertices += sign;
  state.time += sign * vertex.time[bin.kind];
  state.held += sign * vertex.held;
  if (vertex.scratch <= 0)
    return;
  auto &users = state.scratch[vertex.scratch];
  users += sign;
  if (users == 0)
    state.scratch.erase(vertex.scratch);
}

void Assignment::countNet(const Net &net, int sign) {
  touched.clear();
  for (int end : net.ends)
    if (touched.empty() || touched.back() != chunkOf[end])
      touched.push_back(chunkOf[end]);
  std::ranges::sort(touched);
  touched.erase(std::unique(touched.begin(), touched.end()), touched.end());

  for (int chunk : touched) {
    const Bin &bin = pipeline.bins[chunk];
    double &charge = charges[bin.rank] = std::max(charges[bin.rank], 0.0);
    bool hearsOnlyProducer = net.producer >= 0 && chunk != chunkOf[net.producer];
    for (int other : hearsOnlyProducer ? std::span(chunkOf).subspan(net.producer, 1) : touched)
      if (pipeline.bins[other].rank != bin.rank)
        charge = std::max(charge, (other < chunk ? bin.before : bin.after).timeOf(net.sentBytes));
  }
  for (int chunk : touched) {
    const Bin &bin = pipeline.bins[chunk];
    if (double charge = std::exchange(charges[bin.rank], -1); charge >= 0) {
      ranks[bin.rank].load += sign * (charge + net.timeOn(bin.kind));
      ranks[bin.rank].bytes += sign * net.bytes;
    }
  }
}

double Assignment::bytesOf(int rank) const {
  double bytes = ranks[rank].bytes;
  for (int chunk : ranks[rank].chunks)
    bytes += states[chunk].held * pipeline.bins[chunk].inFlight;
  return bytes;
}

double Assignment::scratchBeside(const Bin &bin) const {
  double scratch = 0;
  for (int chunk : ranks[bin.rank].chunks)
    if (chunk != bin.chunk)
      scratch = std::max(scratch, states[chunk].largestScratch());
  return scratch;
}

double Assignment::overflowOf(const Bin &bin) const {
  double scratch = std::max(states[bin.chunk].largestScratch(), scratchBeside(bin));
  return std::max(bytesOf(bin.rank) + scratch - bin.memory, 0.0);
}

Score Assignment::score() const {
  Score score{0, 0, 0};
  for (const Bin &bin : pipeline.firstBins) {
    double load = loadOf(bin.rank);
    score.overflow += overflowOf(bin);
    score.bottleneck = std::max(score.bottleneck, load);
    score.spread += load * load;
  }
  double emphasis = pipeline.chunkEmphasis();
  for (const ChunkState &state : states)
    score.spread += emphasis * state.time * state.time;
  return score;
}

void Assignment::move(int vertex, int chunk, Work &work) {
  auto count = [&](int sign) {
    countVertex(vertex, sign);
    for (int net : graph.vertices[vertex].nets) {
      countNet(graph.nets[net], sign);
      work.spend(10 + std::ssize(graph.nets[net].ends) + 2 * std::ssize(touched));
    }
  };
  count(-1);
  chunkOf[vertex] = chunk;
  count(1);
}

std::vector<int> Assignment::findMoves(int number) const {
  const Vertex &vertex = graph.vertices[number];
  int chunk = chunkOf[number], first = vertex.earliest, last = vertex.latest;
  for (int previous : vertex.before)
    first = std::max(first, chunkOf[previous]);
  for (int next : vertex.after)
    last = std::min(last, chunkOf[next]);
  if (first == last || (states[chunk].vertices == 1 && !pipeline.bins[chunk].mayBeEmpty))
    return {};

  constexpr int kMostEnds = 4;
  std::vector<int> moves = {chunk - 1, chunk + 1};
  for (int net : vertex.nets)
    for (int end : graph.nets[net].ends | std::views::take(kMostEnds))
      if (std::ranges::find(moves, chunkOf[end]) == moves.end())
        moves.push_back(chunkOf[end]);
  std::erase_if(moves, [&](int other) {
    return other == chunk || other < first || other > last ||
           states[other].segment != vertex.segment ||
           (vertex.pinnedRank >= 0 && pipeline.bins[other].rank != vertex.pinnedRank);
  });
  return moves;
}

void Assignment::improve(double mostTime, Work &work) {
  Score current = score();
  for (bool hasMoved = true; std::exchange(hasMoved, false);)
    for (int vertex = 0; vertex < graph.size() && !work.isSpent(); ++vertex) {
      work.spend(4);
      for (int chunk : findMoves(vertex)) {
        int home = chunkOf[vertex];
        move(vertex, chunk, work);
        work.spend(2 * pipeline.size());
        Score next = score();
        if (next.beats(current) && (states[chunk].time <= mostTime || current.overflow > 0)) {
          current = next;
          hasMoved = true;
        } else {
          move(vertex, home, work);
        }
      }
    }
}

} // namespace gpipe::solver
