// The patterns follow Qi et al., "Zero Bubble Pipeline Parallelism" and "Pipeline Parallelism with
// Controllable Memory": what a rank holds is how long a micro-batch stays, over the period.

#include "Schedule/Patterns.h"

#include <algorithm>
#include <optional>

namespace gpipe {

/// On three ranks, where rank r puts off r weight gradients:
///
///   F0 F1 F2 .. .. I0 W0 F3 I1 W1 F4 I2 W2 ..
///   .. F0 F1 .. I0 F2 .. I1 W0 F3 I2 W1 F4 ..
///   .. .. F0 I0 F1 I1 F2 I2 W0 F3 I3 W1 F4 ..
Pattern zeroBubblePattern(int ranks, int microBatches, const PipelineCosts &costs) {
  // The bytes of a micro-batch that waits for its input gradient, of one that waits for its weight
  // gradient, and of the one whose turn it is beyond the former.
  std::vector<int64_t> waiting(ranks), deferred(ranks), passing(ranks);
  for (auto [rank, from, to, bytes, needsRecomputation] : costs.holdings) {
    (from == RunKind::Forward && to != from ? waiting : passing)[rank] += bytes;
    if (to == RunKind::WeightGradient && to != from)
      deferred[rank] += bytes;
  }
  std::vector<int64_t> undeferred(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    undeferred[rank] = (costs.residentBytes.empty() ? 0 : costs.residentBytes[rank]) +
                       std::min(ranks - rank, microBatches) * waiting[rank] + passing[rank];
  int64_t fullest = std::ranges::max(undeferred);

  Pattern pattern{.period = 3};
  for (int rank = 0; rank < ranks; ++rank) {
    int64_t each = std::max(waiting[rank], deferred[rank]);
    int64_t room = costs.roomBytes.empty() ? fullest : std::min(fullest, costs.roomBytes[rank]);
    int lag = each == 0 ? rank : std::clamp<int64_t>((room - undeferred[rank]) / each, 0, rank);
    int backward = 3 * ranks - 2 - 2 * rank;
    pattern.ticks.push_back({rank, backward, backward + 3 * lag + 1});
    pattern.limits.push_back({ranks - rank + lag, lag + 1});
  }
  return pattern;
}

namespace {

constexpr int kVPeriod = 6;

/// The ticks from one run of a micro-batch to its next.
struct VShape {
  /// To the next rank, and to the one before.
  int down, up;
  /// On one rank: at the bottom of the V going forward, at the loss, and at the bottom going back.
  std::array<int, 3> turns;
};

/// The most micro-batches that two chunks hold together, in the steady state.
int mostHeld(Pattern::Ticks first, Pattern::Ticks second) {
  int most = 0;
  for (int start : {first.forward, second.forward}) {
    int now = start + kVPeriod * first.weightGradient, held = 0;
    for (Pattern::Ticks ticks : {first, second})
      held += (now - ticks.forward) / kVPeriod - (now - ticks.weightGradient) / kVPeriod;
    most = std::max(most, held);
  }
  return most;
}

/// Returns nothing if runs collide or a rank holds too much.
std::optional<Pattern> layOut(VShape shape, int ranks, int held) {
  int crossing = (shape.down + shape.up) * (ranks - 1);
  int backwardStart = crossing + shape.turns[0] + shape.turns[1];
  Pattern pattern{kVPeriod, std::vector<Pattern::Ticks>(2 * ranks), {}};
  for (int rank = 0; rank < ranks; ++rank) {
    Pattern::Ticks &first = pattern.ticks[rank], &second = pattern.ticks[2 * ranks - 1 - rank];
    int descent = shape.down * rank, ascent = crossing - shape.up * rank;
    first.forward = descent;
    second.forward = ascent + shape.turns[0];
    second.backward = backwardStart + descent;
    first.backward = backwardStart + ascent + shape.turns[2];

    std::array<bool, kVPeriod> isTaken{};
    for (int tick : {first.forward, second.forward, second.backward, first.backward}) {
      if (isTaken[tick % kVPeriod])
        return std::nullopt;
      isTaken[tick % kVPeriod] = true;
    }
    for (Pattern::Ticks *ticks : {&second, &first}) {
      ticks->weightGradient = ticks->backward;
      while (isTaken[ticks->weightGradient % kVPeriod])
        ++ticks->weightGradient;
      isTaken[ticks->weightGradient % kVPeriod] = true;
    }
    if (mostHeld(first, second) > held)
      return std::nullopt;
    pattern.limits.push_back({held, held});
  }
  return pattern;
}

} // namespace

/// A micro-batch goes down the ranks and up again, forward and then backward, so the rank whose
/// first chunk holds it longest has the second chunk that holds it least. Wider steps hold more,
/// and leave more slack. On two ranks, with steps of one:
///
///   0F .. .. 3F 3I 3W .. 0I 0W
///   .. 1F 2F .. .. 2I 1I 2W 1W
std::vector<Pattern> vPatterns(int ranks, int held) {
  constexpr int kLongestTurn = kVPeriod - 1;
  constexpr size_t kWanted = 2;
  std::vector<Pattern> patterns;
  for (auto [down, up] : {std::pair{4, 2}, {2, 1}, {1, 1}})
    for (int sum = 3; sum <= 3 * kLongestTurn; ++sum)
      for (int first = 1; first <= kLongestTurn; ++first)
        for (int last = 1; last <= kLongestTurn && first + last < sum; ++last) {
          if (auto pattern = layOut({down, up, {first, sum - first - last, last}}, ranks, held))
            patterns.push_back(std::move(*pattern));
          if (patterns.size() == kWanted)
            return patterns;
        }
  return patterns;
}

} // namespace gpipe
