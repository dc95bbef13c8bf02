#include "Solver/Bounds.h"
#include "Solver/Spine.h"

#include <algorithm>
#include <numeric>

namespace gpipe::solver {
namespace {

/// A figure of the vertices, summed up to each place on the spine.
struct Sums {
  template <typename Figure>
  Sums(const Hypergraph &graph, const Spine &spine, Figure figure)
      : surely(spine.size() + 2), possibly(surely), onPath(surely) {
    for (int number = 0; number < graph.size(); ++number) {
      double value = figure(graph.vertices[number]);
      surely[spine.precedes[number] + 1] += value;
      possibly[spine.follows[number] + 1] += value;
      if (spine.follows[number] == spine.precedes[number])
        onPath[spine.follows[number] + 1] += value;
    }
    for (std::vector<double> *sums : {&surely, &possibly, &onPath})
      std::partial_sum(sums->begin(), sums->end(), sums->begin());
  }

  /// At most the sum over the vertices that must lie between cuts at two places.
  double between(int from, int to) const {
    return std::max(surely[to] - possibly[from], onPath[to] - onPath[from]);
  }

  std::vector<double> surely, possibly, onPath;
};

/// A chunk pays for what must lie in it, and fills up with the weight that may. Only the most
/// weight that the chunks so far can have finished at each place then matters.
class Relaxation {
public:
  Relaxation(const Hypergraph &graph, const Pipeline &pipeline)
      : graph(graph), pipeline(pipeline), spine(graph),
        weights(graph, spine, [](const Vertex &vertex) { return vertex.weight; }),
        bytes(graph, spine, [](const Vertex &vertex) { return vertex.bytes; }),
        held(graph, spine, [](const Vertex &vertex) { return vertex.held; }),
        crossings(spine.size() + 1) {
    for (int kind = 0; kind < pipeline.kinds; ++kind) {
      times.emplace_back(graph, spine, [&](const Vertex &vertex) { return vertex.time[kind]; });
      waste.emplace_back(graph, spine, [&](const Vertex &vertex) {
        return vertex.time[kind] * graph.pace[kind] - vertex.weight;
      });
    }
    // Leaving out nets only weakens the bound.
    int64_t room = 64 * std::ssize(crossings);
    for (const Net &net : graph.nets)
      if (net.sentBytes > 0 && room > 0)
        room -= addCrossings(net);
  }

  /// If not, every partition has a load above the ceiling.
  bool admits(double ceiling, Work &work) const {
    double total = weights.possibly[spine.size()] * (1 - kRounding), capacity = 0;
    std::vector<int> earliest(pipeline.size() + 1, spine.size());
    for (int chunk = pipeline.size() - 1; chunk > 0; --chunk) {
      const Bin &bin = pipeline.bins[chunk];
      capacity += graph.pace[bin.kind] * ceiling;
      int &place = earliest[chunk] = earliest[chunk + 1];
      while (place > 0 && weights.possibly[place - 1] + capacity >= total &&
             fits(bin, place - 1, earliest[chunk + 1], ceiling))
        --place;
    }
    earliest.front() = 0;

    std::vector<double> finished(spine.size() + 1, -kNever);
    finished.front() = 0;
    std::vector<std::vector<Expansion>> expansionsByChunk(pipeline.size());
    int furthest = 0;
    for (const Bin &bin : pipeline.bins) {
      auto alike = std::ranges::find_if(pipeline.bins, [&](const Bin &other) {
        return other.kind == bin.kind && other.before == bin.before && other.after == bin.after;
      });
      std::vector<Expansion> &expansions = expansionsByChunk[alike->chunk];
      expansions.resize(furthest + 1);
      for (int from = furthest; from >= earliest[bin.chunk]; --from)
        if (finished[from] >= 0)
          furthest = std::max(furthest, expand(bin, from, earliest[bin.chunk + 1], ceiling,
                                               expansions[from], finished, work));
      if (work.isSpent())
        return true;
    }
    return finished.back() >= total;
  }

private:
  static constexpr double kRounding = 1e-12;

  /// A net that every cut at some place crosses.
  struct Crossing {
    const Net *net;
    /// A chunk that starts here has an end of it if it ends after `nextEnd`. One that ends here has
    /// one if it starts at or before `previousEnd`.
    int nextEnd, previousEnd;
    /// The first place at which it crosses.
    int first;
  };

  /// How far a chunk that started at some place got. One with the same device and links need not
  /// repeat that, since chunks may be empty.
  struct Expansion {
    double finished = -kNever;
    int end = 0;
  };

  int addCrossings(const Net &net) {
    int first = spine.size() + 1, last = -1;
    for (int end : net.ends) {
      first = std::min(first, spine.precedes[end] + 1);
      last = std::max(last, spine.follows[end]);
    }
    for (int place = first; place <= last; ++place)
      crossings[place].push_back({&net, spine.size(), -1, first});
    auto at = [&](int place) -> Crossing & { return crossings[place].back(); };
    for (int end : net.ends) {
      int follows = spine.follows[end], precedes = spine.precedes[end];
      if (follows >= first)
        at(follows).nextEnd = std::min(at(follows).nextEnd, precedes);
      if (precedes < last)
        at(precedes + 1).previousEnd = std::max(at(precedes + 1).previousEnd, follows);
    }
    for (int up = first + 1, down = last - 1; up <= last; ++up, --down) {
      at(up).previousEnd = std::max(at(up).previousEnd, at(up - 1).previousEnd);
      at(down).nextEnd = std::min(at(down).nextEnd, at(down + 1).nextEnd);
    }
    return std::max(last - first + 1, 0);
  }

  bool fits(const Bin &bin, int from, int to, double ceiling) const {
    const Vertex &first = graph.vertices[spine.path[from]];
    const Vertex &last = graph.vertices[spine.path[to - 1]];
    return times[bin.kind].between(from, to) <= ceiling &&
           bytes.between(from, to) + held.between(from, to) * bin.inFlight <= bin.memory &&
           first.latest >= bin.chunk && first.segment == last.segment;
  }

  double transferTime(const Bin &bin, int from, int to) const {
    auto timeOf = [&](const Net &net, const Route &crossed) {
      if (net.producer < 0)
        return crossed.timeOf(net.sentBytes);
      int follows = spine.follows[net.producer], precedes = spine.precedes[net.producer];
      if (follows >= from && precedes < to)
        return crossed.timeOf(net.sentBytes);
      double before = bin.before.timeOf(net.sentBytes), after = bin.after.timeOf(net.sentBytes);
      return precedes < from ? before : follows >= to ? after : std::min(before, after);
    };
    double time = 0;
    for (const Crossing &crossing : crossings[from])
      if (crossing.nextEnd < to)
        time += timeOf(*crossing.net, bin.before);
    for (const Crossing &crossing : crossings[to])
      if (crossing.previousEnd >= from && crossing.first > from)
        time += timeOf(*crossing.net, bin.after);
    return time;
  }

  /// Tries each end from `earliest` on for a chunk that starts at `from`, and returns the last.
  int expand(const Bin &bin, int from, int earliest, double ceiling, Expansion &last,
             std::vector<double> &finished, Work &work) const {
    double pace = graph.pace[bin.kind], most = finished[from] + pace * ceiling;
    int to = std::max(last.finished == finished[from] ? last.end : from + 1, earliest), reached = 0;
    work.spend(3);
    for (; to <= spine.size() && graph.vertices[spine.path[to - 1]].earliest <= bin.chunk &&
           fits(bin, from, to, ceiling);
         ++to) {
      work.spend(2);
      if (finished[to] >= std::min(most, weights.possibly[to]))
        continue;
      work.spend(4 + std::ssize(crossings[from]) + std::ssize(crossings[to]));
      double transfers = transferTime(bin, from, to);
      double weight = most - pace * transfers - waste[bin.kind].between(from, to);
      if (times[bin.kind].between(from, to) + transfers > ceiling ||
          weight < weights.surely[to] * (1 - kRounding))
        continue;
      finished[to] = std::max(finished[to], std::min(weight, weights.possibly[to]));
      reached = to;
    }
    last = {finished[from], to};
    finished[from] = std::min(most, weights.possibly[from]);
    return reached;
  }

  const Hypergraph &graph;
  const Pipeline &pipeline;
  Spine spine;
  Sums weights, bytes, held;
  /// By kind. Waste is the weight that a device could have finished while it runs a vertex that
  /// suits another kind better.
  std::vector<Sums> times, waste;
  std::vector<std::vector<Crossing>> crossings;
};

} // namespace

double boundBySpine(const Hypergraph &graph, const Pipeline &pipeline, double bound, double known,
                    Work &work) {
  Relaxation relaxation(graph, pipeline);
  work.spend(4 * graph.sweep());
  constexpr double kPrecision = 1e-4;
  double admitted = known;
  while (admitted - bound > kPrecision * bound && !work.isSpent()) {
    double middle = (bound + admitted) / 2;
    (relaxation.admits(middle, work) ? admitted : bound) = middle;
  }
  if (admitted == known && !work.isSpent() && !relaxation.admits(known * (1 - kTolerance), work))
    return known;
  return bound;
}

} // namespace gpipe::solver
