#include "Solver/Chains.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

namespace gpipe::solver {
namespace {

int cheapestCut(const Cuts &cuts, int first, int end) {
  return std::ranges::min(std::views::iota(first, end), {},
                          [&](int cut) { return cuts.sentBytes(cut); });
}

/// The first cut, the last, and about `count` cheap ones that are spread between them.
std::vector<int> sampleCuts(const Cuts &cuts, int first, int last, int count) {
  int mostCuts = (last - first) / count;
  double mostWeight = (cuts.weight(last) - cuts.weight(first)) / count;
  std::vector<int> sample = {first};
  for (int start = first + 1, end = start; start < last; start = end) {
    do
      ++end;
    while (end < last && end - start < mostCuts &&
           cuts.weight(end) - cuts.weight(start) < mostWeight);
    sample.push_back(cheapestCut(cuts, start, end));
  }
  sample.push_back(last);
  return sample;
}

/// The first number below `end` for which `holds` is false.
template <typename Predicate>
int firstFailure(int end, Predicate holds) {
  auto numbers = std::views::iota(0, end);
  return static_cast<int>(std::ranges::partition_point(numbers, holds) - numbers.begin());
}

/// Works on indices into the candidates.
class BottleneckSearch {
public:
  BottleneckSearch(const Cuts &cuts, std::span<const int> candidates, double floor, double ceiling,
                   Work &work)
      : cuts(cuts), candidates(candidates), count(static_cast<int>(candidates.size())),
        floor(floor), ceiling(ceiling), work(work) {}

  std::optional<Chain> run(std::span<const Bin> bins) {
    // Before this, a cut leaves the later chunks too much.
    std::vector<int> earliest(bins.size() + 1, count - 1);
    for (size_t chunk = bins.size(); chunk-- > 0;) {
      earliest[chunk] = firstFailure(count, [&](int start) {
        return !mightFit(bins[chunk], start, earliest[chunk + 1], ceiling);
      });
      if (earliest[chunk] == count)
        return std::nullopt;
    }
    if (earliest.front() > 0)
      return std::nullopt;

    std::vector<Row> rows = {{0, {0}}};
    bottlenecks = {0};
    for (size_t chunk = 0; chunk < bins.size(); ++chunk) {
      rows.push_back(addChunk(bins[chunk], rows.back(), earliest[chunk + 1]));
      if (rows.back().starts.empty() || work.isSpent())
        return std::nullopt;
    }

    Chain chain(rows.size());
    int index = count - 1;
    for (size_t cut = rows.size(); cut-- > 0; index = rows[cut].starts[index - rows[cut].first])
      chain[cut] = candidates[index];
    return chain;
  }

private:
  /// For the ends of a chunk from `first` on, the best start.
  struct Row {
    int first;
    std::vector<int> starts;
  };

  bool mightFit(const Bin &bin, int start, int end, double limit) const {
    return cuts.mightFit(bin, candidates[start], candidates[end], limit);
  }

  Row addChunk(const Bin &bin, const Row &previous, int earliest) {
    int low = previous.first, high = low + static_cast<int>(previous.starts.size()) - 1;
    std::vector<double> before = std::exchange(bottlenecks, {}), leastFrom = before;
    for (size_t index = before.size() - 1; index-- > 0;)
      leastFrom[index] = std::min(leastFrom[index], leastFrom[index + 1]);

    Row row{std::max(earliest, bin.mayBeEmpty ? low : low + 1)};
    int reach = firstFailure(count, [&](int end) { return mightFit(bin, high, end, ceiling); });
    int64_t workOfLoad = cuts.workOfLoad();
    // The best start for one end is near that for the last, so the search goes outwards from there.
    int guess = low;
    for (int end = row.first; end < reach && !work.isSpent(); ++end) {
      double least = std::nextafter(ceiling, kNever);
      int best = -1, top = std::min(high, bin.mayBeEmpty ? end : end - 1);
      auto attempt = [&](int start) {
        work.spend(2);
        if (before[start - low] >= least ||
            cuts.leastLoad(bin, candidates[start], candidates[end]) >= least)
          return;
        work.spend(workOfLoad);
        double load = cuts.load(bin, candidates[start], candidates[end]);
        if (load >= least)
          return;
        least = std::max(load, before[start - low]);
        best = start;
      };
      work.spend(8);
      while (guess < top && !mightFit(bin, guess, end, ceiling))
        ++guess;
      for (int start = guess; start <= top && leastFrom[start - low] < least; ++start)
        if (attempt(start); best >= 0 && least <= floor)
          break;
      for (int start = guess - 1;
           start >= low && (best < 0 || least > floor) && mightFit(bin, start, end, least); --start)
        attempt(start);

      if (best < 0 && row.starts.empty()) {
        ++row.first;
        continue;
      }
      guess = best < 0 ? guess : best;
      row.starts.push_back(best);
      bottlenecks.push_back(best < 0 ? kNever : least);
    }
    while (!row.starts.empty() && row.starts.back() < 0)
      row.starts.pop_back();
    bottlenecks.resize(row.starts.size());
    return row;
  }

  const Cuts &cuts;
  std::span<const int> candidates;
  int count;
  double floor, ceiling;
  Work &work;
  /// Of the chunks so far, by end in the last row.
  std::vector<double> bottlenecks;
};

/// The cut itself, and then the cheapest of each of `reach` strides on either side.
std::vector<int> alternativesTo(const Cuts &cuts, const Chain &chain, size_t index, int stride,
                                int reach) {
  std::vector<int> alternatives = {chain[index]};
  if (index == 0 || index + 1 == chain.size())
    return alternatives;
  for (int step = -reach; step <= reach; ++step) {
    int start = chain[index] + step * stride - stride / 2;
    int first = std::max(start, chain.front()), end = std::min(start + stride, chain.back() + 1);
    if (first < end && step != 0)
      alternatives.push_back(cheapestCut(cuts, first, end));
  }
  return alternatives;
}

/// Moves all cuts at once, each to one of its alternatives. Returns whether any moved.
bool shiftCuts(const Cuts &cuts, std::span<const Bin> bins, double chunkEmphasis, double ceiling,
               int stride, int reach, Chain &chain, Work &work) {
  struct State {
    int cut;
    double squares;
    size_t previous;
  };
  std::vector<std::vector<State>> rows = {{{chain.front(), 0, 0}}};
  for (const Bin &bin : bins) {
    std::vector<State> row;
    for (int end : alternativesTo(cuts, chain, rows.size(), stride, reach)) {
      State best{end, kNever, 0};
      work.spend(stride + 2 * std::ssize(rows.back()));
      for (size_t index = 0; index < rows.back().size(); ++index) {
        const State &start = rows.back()[index];
        double time = cuts.time(bin, start.cut, end);
        auto improves = [&](double load) {
          double squares = start.squares + load * load + chunkEmphasis * time * time;
          return load <= ceiling && squares < best.squares * (1 - kTolerance) ? squares : kNever;
        };
        if (start.cut > end || improves(cuts.leastLoad(bin, start.cut, end)) == kNever)
          continue;
        work.spend(cuts.workOfLoad());
        if (double squares = improves(cuts.load(bin, start.cut, end)); squares < kNever)
          best = {end, squares, index};
      }
      if (best.squares < kNever)
        row.push_back(best);
    }
    if (row.empty())
      return false;
    rows.push_back(std::move(row));
  }

  Chain old = chain;
  for (size_t cut = rows.size(), index = 0; cut-- > 0; index = rows[cut][index].previous)
    chain[cut] = rows[cut][index].cut;
  return chain != old;
}

} // namespace

std::vector<int> cutsBetween(int first, int last) {
  std::vector<int> numbers(last - first + 1);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

std::optional<Chain> minimiseBottleneck(const Cuts &cuts, std::span<const int> candidates,
                                        std::span<const Bin> bins, double floor, double ceiling,
                                        Work &work) {
  return BottleneckSearch(cuts, candidates, floor, ceiling, work).run(bins);
}

std::optional<Chain> cutCoarseToFine(const Cuts &cuts, int first, int last,
                                     std::span<const Bin> bins, double floor, double ceiling,
                                     Work &work) {
  constexpr int64_t kWorkForAnyAnswer = int64_t{1} << 28;
  Work reserve(kWorkForAnyAnswer);
  std::vector<int> sample = sampleCuts(cuts, first, last, 64 + 3 * static_cast<int>(bins.size()));
  std::optional<Chain> rough =
      minimiseBottleneck(cuts, sample, bins, floor, ceiling, ceiling == kNever ? reserve : work);
  if (rough)
    ceiling = bottleneckOf(cuts, bins, *rough);
  std::optional<Chain> fine;
  if (std::ssize(sample) <= last - first && (!rough || ceiling > floor))
    fine = minimiseBottleneck(cuts, cutsBetween(first, last), bins, floor, ceiling,
                              ceiling == kNever ? reserve : work);
  work.spend(kWorkForAnyAnswer - reserve.left());
  return fine ? fine : rough;
}

double bottleneckOf(const Cuts &cuts, std::span<const Bin> bins, const Chain &chain) {
  double bottleneck = 0;
  for (size_t chunk = 0; chunk < bins.size(); ++chunk)
    bottleneck = std::max(bottleneck, cuts.load(bins[chunk], chain[chunk], chain[chunk + 1]));
  return bottleneck;
}

void evenOut(const Cuts &cuts, std::span<const Bin> bins, double chunkEmphasis, double ceiling,
             Chain &chain, Work &work) {
  constexpr int kCoarseReach = 3, kFineReach = 8;
  int meanChunk = (chain.back() - chain.front()) / static_cast<int>(bins.size());
  for (int stride = std::max(meanChunk, 1); stride > 0;
       stride = stride > 3 ? stride / 3 : stride / 2)
    while (shiftCuts(cuts, bins, chunkEmphasis, ceiling, stride,
                     stride > 1 ? kCoarseReach : kFineReach, chain, work) &&
           !work.isSpent()) {
    }
}

} // namespace gpipe::solver
