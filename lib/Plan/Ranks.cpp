#include "Plan/Ranks.h"

#include "Sharding/Buckets.h"
#include "gpipe/contract.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <set>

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
int64_t ncclBytes(const Ranks &ranks, int rank, int member) {
  int number = ranks.deviceNumbers[rank][member];
  int64_t messages = 0, collectives = 0;
  for (size_t peer = 0; peer < ranks.deviceNumbers.size() && messages < runtime::kCommunicatorBytes;
       ++peer)
    if (int other = ranks.deviceNumbers[peer][member]; other != number)
      messages += bytesForPeer(ranks.cluster, number, other);
  gpipe_mesh mesh = ranks.replicas.meshWith(static_cast<int>(ranks.deviceNumbers.size()));
  for (int index = GPIPE_DATA_GROUP; index < GPIPE_GROUPS; ++index) {
    auto group = static_cast<gpipe_group>(index);
    if (sizeOfGroup(mesh, group) == 1 || firstLike(mesh, group) != group)
      continue;
    int size = sizeOfGroup(mesh, group), position = positionIn(mesh, number, group);
    int64_t widest = 0;
    for (int neighbour : {(position + 1) % size, (position + size - 1) % size})
      widest = std::max(
          widest, bytesForPeer(ranks.cluster, number, memberOf(mesh, number, group, neighbour)));
    collectives += group == GPIPE_STAGE_GROUP
                       ? std::min(widest, runtime::kStageChannels * runtime::kChannelBytes)
                       : widest;
  }
  return std::min(messages, runtime::kCommunicatorBytes) + runtime::kPeersAtFullWidth * collectives;
}

std::vector<int> widestGroup(const Cluster &cluster, const gpipe_mesh &mesh, int stage,
                             gpipe_group group) {
  std::vector<int> widest;
  size_t most = 0;
  for (int member = 0; member < sizeOfGroup(mesh, GPIPE_STAGE_GROUP); ++member) {
    int first = memberOf(mesh, rankAt(mesh, {stage}), GPIPE_STAGE_GROUP, member);
    if (positionIn(mesh, first, group) != 0)
      continue;
    std::vector<int> devices;
    std::set<int> hosts;
    for (int position = 0; position < sizeOfGroup(mesh, group); ++position)
      hosts.insert(cluster.hostOf(
          devices.emplace_back(memberOf(mesh, first, group, position) % cluster.size())));
    if (hosts.size() > most)
      std::tie(most, widest) = std::pair(hosts.size(), devices);
  }
  return widest;
}

int64_t shareOfDevice(const Ranks &ranks, int rank, int member) {
  int devices = ranks.cluster.size(), number = ranks.deviceNumbers[rank][member];
  auto world = static_cast<int>(ranks.deviceNumbers.size()) * ranks.replicas.ranks();
  const Device &device = ranks.cluster.device(number);
  // Ranks that share GPUs go without NCCL, or through its sockets.
  if (device.isCpu || world > devices)
    return device.memoryBytes / (world / devices + (number < world % devices ? 1 : 0));
  return std::max(device.memoryBytes - ncclBytes(ranks, rank, member), int64_t{1});
}

} // namespace

const Device &Ranks::device(int rank) const {
  return cluster.device(std::ranges::min(
      deviceNumbers[rank], {}, [&](int number) { return speedOf(cluster.device(number)); }));
}

Link Ranks::link(int from, int to) const {
  Link slowest = cluster.link(deviceNumbers[from].front(), deviceNumbers[to].front());
  for (int member = 1; member < replicas.ranks(); ++member)
    if (Link other = cluster.link(deviceNumbers[from][member], deviceNumbers[to][member]);
        other.bytesPerUs < slowest.bytesPerUs)
      slowest = other;
  return slowest;
}

Ranks placeRanks(Cluster cluster, int stages, Replicas replicas, int64_t memoryBytes,
                 std::vector<Device> &kinds) {
  Ranks ranks{std::move(cluster), replicas};
  ranks.deviceNumbers.resize(stages);
  ranks.groups.resize(stages);
  gpipe_mesh mesh = replicas.meshWith(stages);
  for (int rank = 0; rank < stages; ++rank) {
    for (int member = 0; member < replicas.ranks(); ++member)
      ranks.deviceNumbers[rank].push_back(
          memberOf(mesh, rankAt(mesh, {rank}), GPIPE_STAGE_GROUP, member) % ranks.cluster.size());
    for (int index = 0; index < GPIPE_GROUPS; ++index) {
      auto group = static_cast<gpipe_group>(index);
      gpipe_group like = firstLike(mesh, group);
      ranks.groups[rank][group] =
          like < group ? ranks.groups[rank][like] : widestGroup(ranks.cluster, mesh, rank, group);
    }
  }
  for (int rank = 0; rank < stages; ++rank) {
    int64_t share = std::numeric_limits<int64_t>::max();
    for (int member = 0; member < replicas.ranks(); ++member)
      share = std::min(share, shareOfDevice(ranks, rank, member));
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
  return ranks.size() > 1 && ranks.replicas.count > ranks.replicas.expert &&
         hosts.front().groups.front().count <
             std::min(ranks.cluster.size(), ranks.size() * ranks.replicas.ranks());
}

double costOfOverlap(const Ranks &ranks, int rank, gpipe_group group) {
  // On a CPU, the cores that would move the data are busy computing.
  const Device &device = ranks.device(rank);
  if (device.isCpu)
    return 1;
  const std::vector<int> &members = ranks.groups[rank][group];
  int64_t channels = bytesForPeer(ranks.cluster, members[0], members[1]) / runtime::kChannelBytes;
  return std::min(static_cast<double>(channels) / device.gpu.sms, 1.0);
}

double exposedCollectiveUs(const Ranks &ranks, int rank, const StepTraffic &traffic,
                           double forwardUs, double backwardUs) {
  const Replicas &replicas = ranks.replicas;
  auto timeOf = [&](gpipe_group group, Collective collective, int64_t bytes) {
    return bytes == 0 || ranks.groups[rank][group].size() == 1
               ? 0
               : ranks.collectiveUs(rank, group, collective, bytes);
  };
  int64_t divisor = replicas.reduceInBf16 ? 2 : 1,
          gradientBytes = traffic.accumulatorBytes[GPIPE_DATA_GROUP] / divisor;
  double us = 0;
  for (gpipe_group group : {GPIPE_TENSOR_GROUP, GPIPE_STAGE_GROUP, GPIPE_EXPERT_STAGE_GROUP})
    us += timeOf(group, Collective::AllReduce, traffic.accumulatorBytes[group] / divisor);
  Collective reduction =
      replicas.shardOptimizer ? Collective::ReduceScatter : Collective::AllReduce;
  // An exchange of rows waits for those of the experts, so nothing hides them.
  us += timeOf(GPIPE_EXPERT_DATA_GROUP, reduction,
               traffic.accumulatorBytes[GPIPE_EXPERT_DATA_GROUP] / divisor);
  if (replicas.shardOptimizer)
    us += timeOf(GPIPE_EXPERT_DATA_GROUP, Collective::AllGather, traffic.expertWeightBytes);
  if (replicas.copies() == 1 || gradientBytes == 0)
    return us;
  // A pass with collectives of its own gets only as far as the next of those, so about half as far.
  double room = replicas.ranks() * replicas.expert > replicas.count ? 0.5 : 1;
  auto exposed = [&](int pieces, double eachUs, double besideUs) {
    double hiddenUs = (pieces - 1) * room * std::min(eachUs, besideUs / pieces);
    return pieces * eachUs - hiddenUs * (1 - costOfOverlap(ranks, rank, GPIPE_DATA_GROUP));
  };
  us += exposed(traffic.buckets,
                timeOf(GPIPE_DATA_GROUP, reduction, gradientBytes / traffic.buckets), backwardUs);
  if (!replicas.shardOptimizer)
    return us;
  auto gathers =
      static_cast<int>(std::clamp<int64_t>(traffic.weightBytes / kLeastBucketBytes, 1, kGathers));
  // They all come before the forward pass's own collectives.
  return us +
         exposed(gathers,
                 timeOf(GPIPE_DATA_GROUP, Collective::AllGather, traffic.weightBytes / gathers),
                 room < 1 ? 0 : forwardUs);
}

} // namespace gpipe
