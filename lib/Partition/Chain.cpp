#include "gpipe/Partition/Chain.h"

#include <algorithm>
#include <limits>

namespace gpipe {

ChainCuts cutChain(const Chain &chain, size_t stages) {
  constexpr double kNever = std::numeric_limits<double>::infinity();
  size_t units = chain.work.size();

  // best[end] is the least bottleneck of the units before `end`, on the stages so far.
  std::vector<double> best(units + 1, kNever);
  best[0] = 0;
  std::vector<std::vector<size_t>> starts(stages, std::vector<size_t>(units + 1));
  for (size_t stage = 0; stage < stages; ++stage) {
    std::vector<double> next(units + 1, kNever);
    for (size_t end = stage + 1; end <= units; ++end) {
      double load = chain.cutCosts[end];
      // A longer last stage only grows slower, so the search stops once it cannot win.
      for (size_t start = end; start > stage && load < next[end];) {
        load += chain.work[--start];
        double bottleneck = std::max(best[start], load + chain.cutCosts[start]);
        if (bottleneck < next[end]) {
          next[end] = bottleneck;
          starts[stage][end] = start;
        }
      }
    }
    best = std::move(next);
  }

  ChainCuts cuts{std::vector<size_t>(stages), best[units]};
  for (size_t stage = stages, end = units; stage-- > 0;)
    end = cuts.starts[stage] = starts[stage][end];
  return cuts;
}

} // namespace gpipe
