// Places the ranks of a pipeline, and their replicas, on the devices of a cluster.

#pragma once

#include "Cost/Devices/Cluster.h"
#include "gpipe/contract.h"

namespace gpipe {

/// Data-parallel copies of a pipeline.
struct Replicas {
  int count = 1;
  bool shardOptimizer = false, reduceInBf16 = false;
  /// Whether a stage's replicas are neighbours, instead of a replica's stages.
  bool adjacent = false;

  int optimizerShards() const { return shardOptimizer ? count : 1; }
  gpipe_mesh meshWith(int stages) const {
    gpipe_mesh inner = withOuterAxis(singleRank(), adjacent ? GPIPE_DATA_AXIS : GPIPE_STAGE_AXIS,
                                     adjacent ? count : stages);
    return withOuterAxis(inner, adjacent ? GPIPE_STAGE_AXIS : GPIPE_DATA_AXIS,
                         adjacent ? stages : count);
  }
};

/// All replicas of a rank run the same program, so it is planned for the worst of their devices.
struct Ranks {
  Cluster cluster;
  Replicas replicas;
  /// By rank and replica. Where there are too few devices, the numbers wrap around.
  std::vector<std::vector<int>> deviceNumbers;
  /// By rank: an index into the kernels' times, and the cap in bytes.
  std::vector<int> kinds;
  std::vector<int64_t> memory;

  int size() const { return static_cast<int>(kinds.size()); }
  /// The slowest among a rank's replicas.
  const Device &device(int rank) const;
  Link link(int from, int to) const;
  gpipe_mesh mesh() const { return replicas.meshWith(size()); }
};

/// Adds each new kind of device to `kinds`. With `memoryBytes` of 0, a rank's cap is its share of
/// its device, less NCCL's buffers.
Ranks placeRanks(Cluster cluster, int stages, Replicas replicas, int64_t memoryBytes,
                 std::vector<Device> &kinds);

/// Whether `Replicas::adjacent` changes any rank's devices or links.
bool orderOfAxesMatters(const Ranks &ranks);

/// What it adds to a step that a rank's replicas combine their gradients, whose `buckets` fill
/// evenly during `backwardUs`, and share their weights if each updates only a part.
double exposedCollectiveUs(const Ranks &ranks, int rank, int64_t gradientBytes, int buckets,
                           int64_t weightBytes, double backwardUs);

} // namespace gpipe
