// Dropping a value saves its bytes for each micro-batch in flight, but recomputed values live
// together from the first use of one to the last use of its inputs. Checkpoints bound that: a chunk
// is cut into segments, and what crosses from one to the next is always kept. For each number of
// segments, the other values are recomputed in order of time a byte, and the cheapest fit wins.

#include "Plan/ActivationCheckpointing.h"

#include "Plan/Estimate.h"

#include <algorithm>
#include <deque>
#include <numeric>

namespace gpipe {
namespace {

/// A rank's values, for one number of segments.
struct Ranking {
  /// Those that the backward pass does not read, but may need to compute others.
  std::vector<int> passing;
  /// Those that it reads, the best to recompute first.
  std::vector<int> kept;
  /// Entry `i` is what recomputing the first `i` of those saves, before recomputation takes its
  /// share.
  std::vector<double> savings{0};
};

/// The first `count` values of a rank's ranking, and what recomputing them leads to.
struct Choice {
  const Ranking *ranking = nullptr;
  size_t count = 0;
  /// The longest shorter count that is known not to be enough.
  size_t tooFew = 0;
  int64_t excess = std::numeric_limits<int64_t>::max();
  double time = 0;

  bool fits() const { return excess <= 0; }
  bool beats(const Choice &other) const {
    return std::pair(std::max<int64_t>(excess, 0), time) <
           std::pair(std::max<int64_t>(other.excess, 0), other.time);
  }
};

/// The gaps between segments, each of which keeps about `taper` bytes less than the one before. An
/// end is at the narrowest gap near where it is due.
std::vector<size_t> endsOfSegments(const std::vector<double> &keptBefore,
                                   const std::vector<int64_t> &crossing, size_t segments,
                                   double taper) {
  auto count = static_cast<double>(segments);
  double mean = keptBefore.empty() ? 0 : keptBefore.back() / count;
  taper = std::min(taper, 2 * mean / (count + 1)); // The last must keep something.
  double share = mean + taper * (count - 1) / 2, due = 0;
  std::vector<size_t> ends;
  for (size_t segment = 1; segment < segments; ++segment) {
    due += share;
    share -= taper;
    auto badness = [&](size_t gap) {
      return std::pair(crossing[gap], std::abs(keptBefore[gap] - due));
    };
    size_t best = std::ranges::lower_bound(keptBefore, due - share / 2) - keptBefore.begin();
    for (size_t gap = best; gap < keptBefore.size() && keptBefore[gap] < due + share / 2; ++gap)
      if (badness(gap) < badness(best))
        best = gap;
    ends.push_back(best);
  }
  return ends;
}

class RecomputeSearch {
public:
  RecomputeSearch(const KernelGraph &graph, const Ranks &ranks, const Assignment &assignment,
                  const std::vector<double> &inFlight, const std::vector<int64_t> &budgets)
      : graph(graph), ranks(ranks), trial(assignment), inFlight(inFlight), budgets(budgets),
        valuesOf(assignment.form.placement.size()), isKept(graph.buffers.size()),
        lastForwardReader(graph.buffers.size(), -1), best(ranks.size()) {
    trial.recompute = Recompute::Auto;
    for (int value = 0; value < std::ssize(graph.buffers); ++value) {
      if (!graph.isRecomputable(value))
        continue;
      int chunk = trial.chunkOf[graph.unitOf(value)];
      valuesOf[chunk].push_back(value);
      for (int reader : graph.buffers[value].readers) {
        const KernelGraph::Kernel &kernel = graph.kernels[reader];
        if (kernel.unit < 0 || trial.chunkOf[kernel.unit] != chunk)
          continue;
        if (kernel.kind == RunKind::Forward)
          lastForwardReader[value] = std::max(lastForwardReader[value], reader);
        else
          isKept[value] = true;
      }
    }
  }

  std::vector<bool> run() {
    std::vector<Choice> nothing(ranks.size());
    tryDropping(nothing);
    size_t longest = std::ranges::max(valuesOf, {}, &std::vector<int>::size).size();
    // The peak is least at about the square root of the layers, and the time at somewhat more.
    for (size_t segments = 1, misses = 0;
         segments <= std::max<size_t>(longest / 2, 1) && misses < 2; segments *= 2) {
      bool gained = searchAlong(rankings.emplace_back(rankValues(segments)), nothing);
      misses = gained || segments < 4 ? 0 : misses + 1;
    }
    takeBackSurplus();
    return recomputedBy(best);
  }

private:
  std::vector<bool> recomputedBy(const std::vector<Choice> &choices) const {
    std::vector<bool> recomputed(graph.buffers.size());
    for (const Choice &choice : choices) {
      if (choice.count == 0)
        continue;
      for (int value : choice.ranking->passing)
        recomputed[value] = true;
      for (int value : std::span(choice.ranking->kept).first(choice.count))
        recomputed[value] = true;
    }
    return recomputed;
  }

  /// Ranks do not affect each other, so one trial serves them all. Returns whether any gained much.
  bool tryDropping(std::vector<Choice> &choices) {
    trial.recomputed = recomputedBy(choices);
    Estimate costs = estimatePlan(graph, ranks, trial);
    std::vector<int64_t> peaks = estimatePeaks(costs.pipeline, trial.form.placement, inFlight);
    bool gained = false;
    for (int rank = 0; rank < ranks.size(); ++rank) {
      Choice &choice = choices[rank];
      choice.excess = peaks[rank] - budgets[rank];
      choice.time = costs.ranks[rank].recomputeUs;
      if (!choice.beats(best[rank]))
        continue;
      gained |= !best[rank].fits() || choice.time < 0.95 * best[rank].time;
      best[rank] = choice;
    }
    return gained;
  }

  /// Each trial recomputes as much more as the last one lacked, by a growing factor, since
  /// recomputed values take back some of what is saved.
  bool searchAlong(const std::vector<Ranking> &byRank, std::vector<Choice> choices) {
    bool gained = false;
    for (double factor : {1.0, 1.5, 3.0, 10.0}) {
      bool changed = false;
      for (int rank = 0; rank < ranks.size(); ++rank) {
        Choice &choice = choices[rank];
        const Ranking &ranking = byRank[rank];
        if (choice.fits() || choice.count == ranking.kept.size() ||
            (best[rank].fits() && choice.time >= best[rank].time))
          continue;
        double wanted = ranking.savings[choice.count] + factor * static_cast<double>(choice.excess);
        size_t count = std::ranges::lower_bound(ranking.savings, wanted) - ranking.savings.begin();
        choice = {&ranking, std::min(count, ranking.kept.size()), choice.count};
        changed = true;
      }
      if (!changed)
        break;
      gained |= tryDropping(choices);
    }
    return gained;
  }

  void takeBackSurplus() {
    for (int round = 0; round < 4; ++round) {
      std::vector<Choice> choices = best;
      bool changed = false;
      for (Choice &choice : choices)
        if (choice.fits() && choice.count > choice.tooFew + 1) {
          choice.count = std::midpoint(choice.tooFew, choice.count);
          changed = true;
        }
      if (!changed)
        return;
      tryDropping(choices);
      for (int rank = 0; rank < ranks.size(); ++rank)
        if (best[rank].count != choices[rank].count)
          best[rank].tooFew = choices[rank].count;
    }
  }

  /// Marks what crosses the ends of segments that lead to about equal peaks.
  void markCheckpoints(const std::vector<int> &values, size_t segments,
                       std::vector<bool> &isCheckpoint) const {
    // Gap `i` follows value `i`, and a value crosses the gaps up to its `reach`.
    std::vector<size_t> reach;
    std::vector<int64_t> crossing(values.size() + 1);
    std::vector<double> keptBefore;
    double kept = 0;
    for (size_t index = 0; index < values.size(); ++index) {
      int64_t bytes = graph.buffers[values[index]].bytes;
      // Its reader runs again for any of its results, so it crosses the gaps between those too.
      auto results = std::ranges::equal_range(values, lastForwardReader[values[index]], {},
                                              [&](int x) { return graph.buffers[x].producer; });
      size_t last = results.end() - values.begin() - (results.empty() ? 0 : 1);
      reach.push_back(std::max(last, index));
      crossing[index] += bytes;
      crossing[reach.back()] -= bytes;
      keptBefore.push_back(kept += isKept[values[index]] ? static_cast<double>(bytes) : 0);
    }
    std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());

    std::vector<size_t> ends = endsOfSegments(keptBefore, crossing, segments, 0);
    // Recomputed values take the room of later checkpoints, so earlier segments can be longer.
    double checkpoints = 0;
    for (size_t end : ends)
      checkpoints += static_cast<double>(crossing[end]);
    if (!ends.empty())
      ends = endsOfSegments(keptBefore, crossing, segments,
                            checkpoints / static_cast<double>(ends.size()));
    for (size_t index = 0; index < values.size(); ++index)
      if (auto end = std::ranges::lower_bound(ends, index); end != ends.end())
        isCheckpoint[values[index]] = *end < reach[index];
  }

  double saving(int value) const {
    return static_cast<double>(graph.buffers[value].bytes + 1) *
           inFlight[trial.chunkOf[graph.unitOf(value)]];
  }

  std::vector<Ranking> rankValues(size_t segments) const {
    std::vector<Ranking> byRank(ranks.size());
    std::vector<bool> isCheckpoint(graph.buffers.size());
    // The time to compute a value from those that are kept.
    std::vector<double> time(graph.buffers.size());
    for (int chunk = 0; chunk < std::ssize(valuesOf); ++chunk) {
      int rank = trial.form.placement[chunk];
      markCheckpoints(valuesOf[chunk], segments, isCheckpoint);
      double timeSoFar = 0;
      for (int value : valuesOf[chunk]) {
        const KernelGraph::Kernel &producer = graph.kernels[graph.buffers[value].producer];
        timeSoFar += time[value] = producer.time[ranks.kinds[rank]];
        for (int input : producer.inputs)
          if (graph.isRecomputable(input) && trial.chunkOf[graph.unitOf(input)] == chunk &&
              !isKept[input] && !isCheckpoint[input])
            time[value] += time[input];
        // Paths that meet were counted twice.
        time[value] = std::min(time[value], timeSoFar);
        if (!isCheckpoint[value])
          (isKept[value] ? byRank[rank].kept : byRank[rank].passing).push_back(value);
      }
    }
    for (Ranking &ranking : byRank) {
      std::ranges::stable_sort(ranking.kept, {},
                               [&](int value) { return time[value] / saving(value); });
      for (int value : ranking.kept)
        ranking.savings.push_back(ranking.savings.back() + saving(value));
    }
    return byRank;
  }

  const KernelGraph &graph;
  const Ranks &ranks;
  Assignment trial;
  const std::vector<double> &inFlight;
  const std::vector<int64_t> &budgets;
  /// By chunk, in the order in which they are computed.
  std::vector<std::vector<int>> valuesOf;
  /// By buffer, within its own chunk.
  std::vector<bool> isKept;
  std::vector<int> lastForwardReader;
  std::deque<std::vector<Ranking>> rankings;
  std::vector<Choice> best;
};

} // namespace

std::vector<bool> recomputeAll(const KernelGraph &graph, const Assignment &assignment) {
  std::vector<bool> recomputed(graph.buffers.size());
  for (int value = 0; value < std::ssize(graph.buffers); ++value) {
    auto staysInChunk = [&](int reader) {
      int unit = graph.kernels[reader].unit;
      return unit >= 0 && assignment.chunkOf[unit] == assignment.chunkOf[graph.unitOf(value)];
    };
    recomputed[value] = graph.isRecomputable(value) &&
                        (assignment.recompute != Recompute::ExceptLast ||
                         std::ranges::all_of(graph.buffers[value].readers, staysInChunk));
  }
  return recomputed;
}

std::vector<bool> recomputeUntilWithin(const KernelGraph &graph, const Ranks &ranks,
                                       const Assignment &assignment,
                                       const std::vector<double> &inFlight,
                                       const std::vector<int64_t> &budgets) {
  return RecomputeSearch(graph, ranks, assignment, inFlight, budgets).run();
}

} // namespace gpipe
