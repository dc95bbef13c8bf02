#include "Plan/Ranks.h"

#include "gpipe/contract.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace gpipe {
namespace {

double speedOf(const Device &device) {
  return device.isCpu ? device.cpu.threads() : std::max(device.gpu.f16Tflops, device.gpu.f32Tflops);
}

/// NCCL opens about one channel for each 8 GB/s of a link.
int64_t bytesForPeer(const Cluster &cluster, int number, int peer) {
  constexpr double kBytesPerUs = 8e3, kLeastChannels = 4;
  double channels =
      std::clamp<double>(std::ceil(cluster.link(number, peer).bytesPerUs / kBytesPerUs),
                         kLeastChannels, runtime::kMostChannels);
  return std::bit_ceil(static_cast<unsigned>(channels)) * runtime::kChannelBytes;
}

/// Any stage may turn out to be a peer. If many do, the runtime gives each fewer channels.
int64_t ncclBytes(const Ranks &ranks, int rank, int replica) {
  int number = ranks.deviceNumbers[rank][replica], replicas = ranks.replicas.count;
  int64_t messages = 0, collectives = 0;
  for (size_t peer = 0; peer < ranks.deviceNumbers.size() && messages < runtime::kCommunicatorBytes;
       ++peer)
    if (int other = ranks.deviceNumbers[peer][replica]; other != number)
      messages += bytesForPeer(ranks.cluster, number, other);
  for (int neighbour : {(replica + 1) % replicas, (replica + replicas - 1) % replicas})
    if (int other = ranks.deviceNumbers[rank][neighbour]; other != number)
      collectives = std::max(collectives, bytesForPeer(ranks.cluster, number, other));
  return std::min(messages, runtime::kCommunicatorBytes) + runtime::kPeersAtFullWidth * collectives;
}

int64_t shareOfDevice(const Ranks &ranks, int rank, int replica) {
  int devices = ranks.cluster.size(), number = ranks.deviceNumbers[rank][replica];
  auto world = static_cast<int>(ranks.deviceNumbers.size()) * ranks.replicas.count;
  const Device &device = ranks.cluster.device(number);
  // Ranks that share GPUs go without NCCL, or through its sockets.
  if (device.isCpu || world > devices)
    return device.memoryBytes / (world / devices + (number < world % devices ? 1 : 0));
  return std::max(device.memoryBytes - ncclBytes(ranks, rank, replica), int64_t{1});
}

} // namespace

const Device &Ranks::device(int rank) const {
  return cluster.device(std::ranges::min(
      deviceNumbers[rank], {}, [&](int number) { return speedOf(cluster.device(number)); }));
}

Link Ranks::link(int from, int to) const {
  Link slowest = cluster.link(deviceNumbers[from].front(), deviceNumbers[to].front());
  for (int replica = 1; replica < replicas.count; ++replica)
    if (Link other = cluster.link(deviceNumbers[from][replica], deviceNumbers[to][replica]);
        other.bytesPerUs < slowest.bytesPerUs)
      slowest = other;
  return slowest;
}

Ranks placeRanks(Cluster cluster, int stages, Replicas replicas, int64_t memoryBytes,
                 std::vector<Device> &kinds) {
  Ranks ranks{std::move(cluster), replicas};
  ranks.deviceNumbers.resize(stages);
  for (int rank = 0; rank < stages; ++rank)
    for (int replica = 0; replica < replicas.count; ++replica)
      ranks.deviceNumbers[rank].push_back(rankAt(replicas.meshWith(stages), {rank, replica}) %
                                          ranks.cluster.size());
  for (int rank = 0; rank < stages; ++rank) {
    int64_t share = std::numeric_limits<int64_t>::max();
    for (int replica = 0; replica < replicas.count; ++replica)
      share = std::min(share, shareOfDevice(ranks, rank, replica));
    ranks.memory.push_back(memoryBytes > 0 ? memoryBytes : share);
    const Device &device = ranks.device(rank);
    ranks.kinds.push_back(static_cast<int>(std::ranges::find(kinds, device) - kinds.begin()));
    if (ranks.kinds.back() == std::ssize(kinds))
      kinds.push_back(device);
  }
  return ranks;
}

bool orderOfAxesMatters(const Ranks &ranks) {
  const std::vector<Host> &hosts = ranks.cluster.hosts();
  return ranks.size() > 1 && ranks.replicas.count > 1 &&
         hosts.front().groups.front().count <
             std::min(ranks.cluster.size(), ranks.size() * ranks.replicas.count);
}

double exposedCollectiveUs(const Ranks &ranks, int rank, int64_t gradientBytes, int buckets,
                           int64_t weightBytes, double backwardUs) {
  const auto &[count, shards, inBf16, adjacent] = ranks.replicas;
  if (count == 1 || gradientBytes == 0)
    return 0;
  auto timeOf = [&](Collective collective, int64_t bytes) {
    return ranks.cluster.collectiveUs(collective, static_cast<double>(bytes),
                                      ranks.deviceNumbers[rank]);
  };
  double reduceUs = timeOf(shards ? Collective::ReduceScatter : Collective::AllReduce,
                           (inBf16 ? gradientBytes / 2 : gradientBytes) / buckets);
  // On a CPU, the cores that would add gradients up are busy computing them.
  double hiddenUs =
      ranks.device(rank).isCpu ? 0 : (buckets - 1) * std::min(reduceUs, backwardUs / buckets);
  return buckets * reduceUs - hiddenUs + (shards ? timeOf(Collective::AllGather, weightBytes) : 0);
}

} // namespace gpipe
