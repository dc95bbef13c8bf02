// What both targets' samplers share. A token's distance is how far its logit lies below the
// largest, and its weight is exp(-distance / temperature).
//
// Top-k and top-p each keep the tokens up to some distance, which bisection finds without a sort.
// The kept token with the largest weight over an exponential draw of its own then wins, as often as
// its weight asks. Unlike a walk along the cumulative weights, that picks the same token from
// logits that differ by rounding, as a request's do beside other requests.

#pragma once

#include "gpipe/contract/Generation.h"

#include <cmath>
#include <cstring>

namespace gpipe::runtime {

/// Of the tokens up to some distance.
struct TokenTally {
  float count, weight;
};

/// The distance that keeps just enough tokens for their `measure` to reach `target`, and any tied
/// with the last. `kept` comes as the tally up to `reach`, and leaves as that of the result.
template <typename TallyUpTo>
GPIPE_ANYWHERE float narrowReach(float reach, TokenTally &kept, float TokenTally::*measure,
                                 float target, TallyUpTo tallyUpTo) {
  // Floats that are not negative are in the order of their bits.
  int32_t low = -1, high = 0;
  memcpy(&high, &reach, sizeof high);
  for (float tooFew = 0; high - low > 1 && kept.count - tooFew > 1;) {
    int32_t middle = low + (high - low) / 2;
    float distance = 0;
    memcpy(&distance, &middle, sizeof distance);
    if (TokenTally own = tallyUpTo(distance); own.*measure >= target) {
      high = middle;
      reach = distance;
      kept = own;
    } else {
      low = middle;
      tooFew = own.count;
    }
  }
  return reach;
}

/// As in Transformers, top-p applies to what top-k has kept.
template <typename TallyUpTo>
GPIPE_ANYWHERE float reachOf(const Draw &draw, TallyUpTo tallyUpTo) {
  float reach = INFINITY;
  if (draw.topK == 0 && draw.topP >= 1)
    return reach;
  TokenTally kept = tallyUpTo(reach);
  if (auto most = static_cast<float>(draw.topK); most > 0 && most < kept.count)
    reach = narrowReach(reach, kept, &TokenTally::count, most, tallyUpTo);
  if (draw.topP < 1)
    reach = narrowReach(reach, kept, &TokenTally::weight, draw.topP * kept.weight, tallyUpTo);
  return reach;
}

/// A token's weight over its draw, or less than `best` if it is.
GPIPE_ANYWHERE inline float raceScore(const Draw &draw, uint32_t token, float weight, float best) {
  // Half a step keeps it above 0, and the smaller factor below 1.
  float uniform = (static_cast<float>(randomWord(token, draw.firstKey, draw.secondKey)) + 0.5F) *
                  0x1.fffffep-33F;
  // The draw is at least `uniform`, so few tokens need the logarithm.
  return weight < best * uniform ? -1 : weight / -log1pf(-uniform);
}

} // namespace gpipe::runtime
