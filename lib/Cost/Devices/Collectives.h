// How long a collective takes on a ring of devices.

#pragma once

#include "Cost/Devices/Cluster.h"

namespace gpipe {

/// NCCL sends small messages by a protocol that starts at once but is slow, and large ones by one
/// that takes `setupUs` longer to start and reaches `bytesPerUs`.
struct Ring {
  double launchUs, stepUs, eagerBytesPerUs, setupUs, bytesPerUs;

  double collectiveUs(Collective collective, double bytes, int ranks) const;
};

/// What was fitted for that many ranks on `fabric`, or else what follows from its link.
Ring ringOf(const Fabric &fabric, int ranks);

/// From the fabric's measurements if it has some, and otherwise from its ring.
double collectiveUs(const Fabric &fabric, Collective collective, double bytes, int ranks);

/// For ranks that are spread evenly over `hosts`. `inner` joins those of a host, and is null if
/// each has one.
double collectiveUsAcrossHosts(const Fabric &network, const Fabric *inner, Collective collective,
                               double bytes, int ranks, int hosts);

} // namespace gpipe
