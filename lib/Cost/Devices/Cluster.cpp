#include "Cost/Devices/Cluster.h"

#include "Cost/Devices/Collectives.h"
#include "Cost/Devices/CpuHost.h"

#include <algorithm>

namespace gpipe {

Cluster::Cluster(std::string name, std::vector<Host> hosts, Fabric network)
    : name(std::move(name)), hostList(std::move(hosts)), networkFabric(std::move(network)) {
  std::ranges::for_each(hostList, shareCpu);
  for (int host = 0; host < std::ssize(hostList); ++host)
    for (int group = 0; group < std::ssize(hostList[host].groups); ++group)
      places.insert(places.end(), hostList[host].groups[group].count, {host, group});
}

const DeviceGroup &Cluster::groupOf(int number) const {
  const Place &place = places.at(number);
  return hostList[place.host].groups[place.group];
}

const Fabric &Cluster::fabricBetween(int from, int to) const {
  if (hostOf(from) != hostOf(to))
    return networkFabric;
  return &groupOf(from) == &groupOf(to) ? groupOf(from).fabric : hostList[hostOf(from)].fabric;
}

Link Cluster::link(int from, int to) const {
  // A copy reads and writes each byte, at about four fifths of the memory's peak.
  constexpr double kCopyUs = 3, kCopyBytesPerUsPerGbPerS = 400;
  if (from == to && !device(from).isCpu)
    return {kCopyUs, kCopyBytesPerUsPerGbPerS * device(from).gpu.memoryGbPerS};
  return fabricBetween(from, to).link;
}

double Cluster::collectiveUs(Collective collective, double bytes,
                             std::span<const int> devices) const {
  // The slowest hop sets the pace of a ring.
  const Fabric *slowest = nullptr;
  double slowestUs = 0;
  int ranks = static_cast<int>(devices.size()), hosts = 1;
  for (int hop = 1; hop < ranks; ++hop) {
    const Fabric &fabric = fabricBetween(devices[hop - 1], devices[hop]);
    if (&fabric == &networkFabric)
      ++hosts;
    else if (double us =
                 &fabric == slowest ? 0 : gpipe::collectiveUs(fabric, collective, bytes, ranks);
             us > slowestUs)
      std::tie(slowest, slowestUs) = std::pair(&fabric, us);
  }
  return hosts == 1
             ? slowestUs
             : collectiveUsAcrossHosts(networkFabric, slowest, collective, bytes, ranks, hosts);
}

} // namespace gpipe
