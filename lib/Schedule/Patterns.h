// The schedules that split the backward pass, each as a pattern that every micro-batch repeats.

#pragma once

#include "Schedule/Schedule.h"

namespace gpipe {

/// One micro-batch's runs, in ticks of equal length. The next micro-batch's are `period` ticks
/// later, and no two runs of a rank ever share a tick. Taken tick by tick, the runs respect the
/// chain of chunks and the limits.
struct Pattern {
  struct Ticks {
    int forward, backward, weightGradient;
  };
  /// Counts of micro-batches, summed over a rank's chunks.
  struct Limits {
    /// From the forward run to the weight gradient.
    int held;
    /// From the input gradient to the weight gradient.
    int deferred;
  };

  int period;
  /// By chunk.
  std::vector<Ticks> ticks;
  /// By rank.
  std::vector<Limits> limits;
};

/// One chunk a rank: 1F1B, with weight gradients put off for as long as the rank then needs no more
/// memory than 1F1B's fullest.
Pattern zeroBubblePattern(int ranks, int microBatches, const PipelineCosts &costs);

/// Two chunks a rank, placed as a V. The patterns with the widest steps and the shortest turns that
/// hold at most `held` on each rank.
std::vector<Pattern> vPatterns(int ranks, int held);

/// The fastest orders found by following the patterns at the real costs, without updates. A rank
/// has one chunk or two.
RankOrders followPatterns(const std::vector<Pattern> &patterns, const std::vector<int> &placement,
                          int microBatches, const PipelineCosts &costs);

} // namespace gpipe
