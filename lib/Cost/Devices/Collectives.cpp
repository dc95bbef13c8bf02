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

static double modelledUs(const Fabric &fabric, Collective collective, double bytes, int ranks) {
  Ring ring = ringOf(fabric, ranks);
  double us = ring.collectiveUs(collective, bytes, ranks);
  if (collective != Collective::AllReduce || fabric.switchBytesPerUs == 0)
    return us;
  // A device sends the switch all its terms, and then its share of the sums.
  return std::min(us,
                  ring.launchUs + ring.setupUs + (bytes + bytes / ranks) / fabric.switchBytesPerUs);
}

// With other ranks than were measured, the bus bandwidth stays, and the latency follows the steps.
double collectiveUs(const Fabric &fabric, Collective collective, double bytes, int ranks) {
  int nearest = 0;
  for (const CollectiveTime &time : fabric.measured)
    if (time.collective == collective &&
        (nearest == 0 || std::abs(time.ranks - ranks) < std::abs(nearest - ranks)))
      nearest = time.ranks;
  if (nearest == 0)
    return modelledUs(fabric, collective, bytes, ranks);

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

double collectiveUsAcrossHosts(const Fabric &network, const Fabric *inner, Collective collective,
                               double bytes, int ranks, int hosts) {
  // A measurement has all that follows in it already.
  if (fittedRing(network.name, ranks) ||
      std::ranges::count(network.measured, collective, &CollectiveTime::collective) > 0)
    return std::max(collectiveUs(network, collective, bytes, ranks),
                    inner ? collectiveUs(*inner, collective, bytes, ranks) : 0);
  double each = static_cast<double>(ranks) / hosts, cards = network.hasCardPerDevice ? each : 1;
  Ring outer = ringOf(network, hosts),
       within = inner ? ringOf(*inner, static_cast<int>(each)) : Ring{0, 0, INFINITY, 0, INFINITY};
  auto timeOf = [&](double innerSteps, double outerSteps, double innerBytes, double outerBytes) {
    auto at = [&](double Ring::*rate) {
      return std::max(innerBytes / within.*rate, outerBytes / cards / outer.*rate);
    };
    return outer.launchUs + innerSteps * within.stepUs + outerSteps * outer.stepUs +
           std::min(at(&Ring::eagerBytesPerUs), outer.setupUs + at(&Ring::bytesPerUs));
  };
  if (collective == Collective::AllToAll)
    return timeOf(0, 1, bytes * (each - 1) / ranks, each * bytes * (ranks - each) / ranks);
  // NCCL runs a ring through each card.
  double rounds = roundsOf(collective), sent = bytesSent(collective, bytes, ranks);
  double ringUs = timeOf(rounds * (ranks - hosts), rounds * (hosts - 1), sent, sent);
  if (collective != Collective::AllReduce)
    return ringUs;
  // Two binary trees over the hosts, each with half of the data, after a chain within each.
  return std::min(ringUs, timeOf(2 * (each - 1), 2 * std::ceil(std::log2(hosts)), 2 * bytes,
                                 hosts == 2 ? bytes : 2 * bytes));
}

} // namespace gpipe
