#include "Cost/Devices/Collectives.h"

#include "Cost/Gpu/Coefficients.h"

#include <algorithm>
#include <cmath>

namespace gpipe {

/// An all-reduce is a reduce-scatter and then an all-gather.
static double roundsOf(Collective collective) {
  return collective == Collective::AllReduce ? 2 : 1;
}

static double stepsOf(Collective collective, int ranks) {
  return collective == Collective::AllToAll ? 1 : roundsOf(collective) * (ranks - 1);
}

/// What crosses each link.
static double bytesSent(Collective collective, double bytes, int ranks) {
  return collective == Collective::Broadcast ? bytes
                                             : roundsOf(collective) * bytes * (ranks - 1) / ranks;
}

double Ring::collectiveUs(Collective collective, double bytes, int ranks) const {
  double sent = bytesSent(collective, bytes, ranks);
  return launchUs + stepsOf(collective, ranks) * stepUs +
         std::min(sent / eagerBytesPerUs, setupUs + sent / bytesPerUs);
}

Ring ringOf(const Fabric &fabric, int ranks) {
  if (std::optional<Ring> ring = fittedRing(fabric.name, ranks))
    return *ring;
  // About the proportions of the rings that were fitted.
  auto [latency, rate] = fabric.link;
  return {latency, latency / 8, rate / 3, 2 * latency, rate};
}

// With other ranks than were measured, the bus bandwidth stays, and the latency follows the steps.
double collectiveUs(const Fabric &fabric, Collective collective, double bytes, int ranks) {
  int nearest = 0;
  for (const CollectiveTime &time : fabric.measured)
    if (time.collective == collective &&
        (nearest == 0 || std::abs(time.ranks - ranks) < std::abs(nearest - ranks)))
      nearest = time.ranks;
  if (nearest == 0)
    return ringOf(fabric, ranks).collectiveUs(collective, bytes, ranks);

  bytes = bytesSent(collective, bytes, ranks) / bytesSent(collective, 1, nearest);
  const CollectiveTime *below = nullptr, *above = nullptr;
  double latency = INFINITY;
  for (const CollectiveTime &time : fabric.measured) {
    if (time.collective != collective || time.ranks != nearest)
      continue;
    latency = std::min(latency, time.us);
    if (time.bytes <= bytes)
      below = &time;
    else if (!above)
      above = &time;
  }
  double us = above ? above->us : below ? below->us * bytes / below->bytes : 0;
  if (below && above)
    us = std::lerp(below->us, above->us, (bytes - below->bytes) / (above->bytes - below->bytes));
  return us + latency * (stepsOf(collective, ranks) / stepsOf(collective, nearest) - 1);
}

} // namespace gpipe
