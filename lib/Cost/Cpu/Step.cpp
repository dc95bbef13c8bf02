#include "Cost/Cpu/Step.h"

#include "formats/Error.h"

#include <algorithm>

namespace gpipe {
namespace {

/// Waking the ranks' threads, and reading the loss.
constexpr double kHostUs = 30;
/// The part of a rank's idle time in which another has work to offer.
constexpr double kHelpfulIdleness = 0.7;
constexpr double kStreamedBatches = 8;

bool isOneCpu(const Cluster &cluster) {
  return cluster.hosts().size() == 1 && cluster.hosts().front().groups.size() == 1 &&
         cluster.device(0).isCpu;
}

RankLoad total(std::span<const RankLoad> ranks) {
  RankLoad sum;
  for (const RankLoad &rank : ranks) {
    sum.busyUs += rank.busyUs;
    sum.matmulUs += rank.matmulUs;
  }
  return sum;
}

double onOneCpu(int cores, double simulatedUs, std::span<const RankLoad> ranks) {
  RankLoad all = total(ranks);
  auto count = static_cast<double>(ranks.size());
  if (count > cores) // They take turns on the cores, and do not help each other.
    return std::max(simulatedUs, all.busyUs / cores);
  if (count == 1 || all.matmulUs == 0)
    return simulatedUs;
  // While a pipeline fills and drains, half of its ranks wait. A helped GEMM takes half as long.
  double idleUs = std::max(count * simulatedUs - all.busyUs, 0.0);
  double helpedUs = std::min(kHelpfulIdleness * idleUs / (count / 2), simulatedUs);
  return simulatedUs - helpedUs * std::min(all.matmulUs / all.busyUs, 1.0) / 2;
}

/// Ranks that share a device take turns on it.
double onDevices(size_t devices, double simulatedUs, std::span<const RankLoad> ranks) {
  std::vector<double> busyUs(devices);
  for (size_t rank = 0; rank < ranks.size(); ++rank)
    busyUs[rank % devices] += ranks[rank].busyUs;
  return std::max(simulatedUs, std::ranges::max(busyUs));
}

} // namespace

Cluster forRanks(const Cluster &cluster, int ranks) {
  if (!isOneCpu(cluster) || ranks == cluster.size())
    return cluster;
  Host host = cluster.hosts().front();
  auto &[device, count, fabric] = host.groups.front();
  device.memoryBytes = device.memoryBytes * count / ranks;
  bool isNamedByCount = cluster.name == concat(count, "x", device.name);
  count = ranks;
  return {
      isNamedByCount ? concat(ranks, "x", device.name) : cluster.name, {host}, cluster.network()};
}

double predictStepUs(const Cluster &cluster, double simulatedUs, std::span<const RankLoad> ranks) {
  double clearingUs = 0;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    int device = rank % cluster.size();
    // Clearing moves half of what a copy does.
    clearingUs = std::max(
        clearingUs, cluster.link(device, device).transferUs(ranks[rank].accumulatorBytes / 2));
  }
  return kHostUs + clearingUs +
         (isOneCpu(cluster) ? onOneCpu(cluster.device(0).cpu.cores, simulatedUs, ranks)
                            : onDevices(cluster.size(), simulatedUs, ranks));
}

double predictBatchUs(const Cluster &cluster, double simulatedUs, std::span<const RankLoad> ranks) {
  if (isOneCpu(cluster)) {
    double steadyUs = std::ranges::max(ranks, {}, &RankLoad::busyUs).busyUs;
    simulatedUs = steadyUs + (simulatedUs - steadyUs) / kStreamedBatches;
  }
  return predictStepUs(cluster, simulatedUs, ranks);
}

} // namespace gpipe
