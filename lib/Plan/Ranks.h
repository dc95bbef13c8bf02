// Places the ranks of a pipeline, and their replicas, on the devices of a cluster.

#pragma once

#include "Cost/Devices/Cluster.h"
#include "gpipe/contract.h"

namespace gpipe {

/// The ranks of each stage: `count` replicas, each of which divides the ops among some.
struct Replicas {
  int count = 1;
  bool shardOptimizer = false, reduceInBf16 = false;
  /// Whether a stage's replicas are neighbours, instead of a replica's stages.
  bool adjacent = false;

  /// So many of the replicas share the experts.
  int tensor = 1, context = 1, expert = 1;

  int ranks() const { return count * tensor * context; }
  /// Those that have the same weights.
  int copies() const { return count * context; }
  int optimizerShards() const { return shardOptimizer ? copies() : 1; }
  /// The tensor axis has the most traffic, and the context and expert axes the next, so they come
  /// first.
  gpipe_mesh meshWith(int stages) const {
    gpipe_mesh mesh = withOuterAxis(withOuterAxis(singleRank(), GPIPE_TENSOR_AXIS, tensor),
                                    GPIPE_CONTEXT_AXIS, context);
    mesh = withOuterAxis(mesh, GPIPE_EXPERT_AXIS, expert);
    mesh = withOuterAxis(mesh, adjacent ? GPIPE_DATA_AXIS : GPIPE_STAGE_AXIS,
                         adjacent ? count / expert : stages);
    return withOuterAxis(mesh, adjacent ? GPIPE_STAGE_AXIS : GPIPE_DATA_AXIS,
                         adjacent ? stages : count / expert);
  }
};

/// All replicas of a rank run the same program, so it is planned for the worst of their devices.
struct Ranks {
  Cluster cluster;
  Replicas replicas;
  /// By rank, and position in the stage. Where there are too few devices, the numbers wrap around.
  std::vector<std::vector<int>> deviceNumbers;
  /// By rank: an index into the kernels' times, and the cap in bytes.
  std::vector<int> kinds;
  std::vector<int64_t> memory;
  /// By rank and group: the devices of the one that spans the most hosts.
  std::vector<std::array<std::vector<int>, GPIPE_GROUPS>> groups;

  int size() const { return static_cast<int>(kinds.size()); }
  /// The slowest among a rank's replicas.
  const Device &device(int rank) const;
  Link link(int from, int to) const;
  /// `bytes` are as for `Cluster::collectiveUs`.
  double collectiveUs(int rank, gpipe_group group, Collective collective, int64_t bytes) const {
    return cluster.collectiveUs(collective, static_cast<double>(bytes), groups[rank][group]);
  }
  gpipe_mesh mesh() const { return replicas.meshWith(size()); }
};

/// Adds each new kind of device to `kinds`. With `memoryBytes` of 0, a rank's cap is its share of
/// its device, less NCCL's buffers.
Ranks placeRanks(Cluster cluster, int stages, Replicas replicas, int64_t memoryBytes,
                 std::vector<Device> &kinds);

/// Whether `Replicas::adjacent` changes any rank's devices or links.
bool orderOfAxesMatters(const Ranks &ranks);

/// What a rank combines with the others of its stage once a step.
struct StepTraffic {
  /// By the group that adds to them. Those of the data group fill `buckets` evenly.
  std::array<int64_t, GPIPE_GROUPS> accumulatorBytes{};
  int buckets = 0;
  /// The weights that change and that passes read: those that the data group has, and experts'.
  int64_t weightBytes = 0, expertWeightBytes = 0;
};

/// What that adds to a step. Buckets may overlap `backwardUs`, and gathers of weights `forwardUs`.
double exposedCollectiveUs(const Ranks &ranks, int rank, const StepTraffic &traffic,
                           double forwardUs, double backwardUs);

/// The share of a collective's time that it costs even while kernels run, as it takes SMs from
/// them.
double costOfOverlap(const Ranks &ranks, int rank, gpipe_group group);

} // namespace gpipe
