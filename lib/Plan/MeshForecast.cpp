#include "Plan/MeshForecast.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gpipe {
namespace {

/// Prices one mesh, as if its stages were all alike.
class StageForecast {
public:
  StageForecast(const Mesh &mesh, const Ranks &ranks, const Footprint &all, double microBatches)
      : mesh(mesh), ranks(ranks), all(all), stages(mesh.stages), microBatches(microBatches),
        shardsWeights(mesh.sharding == Mesh::Sharding::Weights) {}

  Forecast run() const {
    double inFlight = std::min(stages, microBatches), kept = all.keptBytes / stages;
    auto cap = static_cast<double>(std::ranges::max(ranks.memory));
    // With checkpoints, a rank holds those of each micro-batch in flight, and one segment.
    double most = inFlight * kept,
           least = std::min(most, 2 * std::sqrt(inFlight * all.cutBytes * kept));
    double dropped =
        std::clamp((fixedBytes() + most - cap) / std::max(most - least, 1.0), 0.0, 1.0);
    // The values that are cheapest to compute again go first.
    double forwardUs = all.forwardUs / stages,
           backwardUs = all.backwardUs / stages + dropped * dropped * forwardUs;
    double eachUs = passUs(forwardUs, 1, 0) + passUs(backwardUs, all.backwardUs > 0 ? 1 : 0, 1) +
                    all.collectiveUs / stages;
    // Schedules that split the backward pass or interleave about halve the bubble.
    double chainUs = stages * eachUs + 2 * (stages - 1) * transferUs();
    eachUs += all.collectiveUs > 0 || shardsWeights ? 2 * transferUs() : 0;
    // The parts of a vocabulary make all stages meet once a micro-batch.
    constexpr double kMeetingCost = 1.05;
    eachUs = mesh.splitsVocabulary ? kMeetingCost * eachUs : std::max(eachUs, all.heaviestUnitUs);
    double pipelineUs = std::max(
        microBatches * std::max(eachUs, transferUs()) + (stages - 1) * eachUs / 2, chainUs);
    return {pipelineUs + endOfStepUs(forwardUs, backwardUs), (fixedBytes() + least) / cap};
  }

private:
  /// What sharding divides a rank's state by. Fewer ranks have the same experts.
  double shardCount() const {
    return mesh.sharding == Mesh::Sharding::None
               ? 1
               : mesh.copies() / std::lerp(1.0, mesh.expert, all.ofExperts);
  }

  double fixedBytes() const {
    double shards = shardCount();
    return (all.stateBytes / shards +
            (all.weightBytes + all.accumulatorBytes) / (shardsWeights ? shards : 1)) /
               stages +
           all.scratchBytes;
  }

  double transferUs() const {
    return mesh.stages == 1
               ? 0
               : std::max(
                     ranks.link(0, 1).transferUs(all.cutBytes),
                     ranks.link(mesh.stages / 2 - 1, mesh.stages / 2).transferUs(all.cutBytes));
  }

  /// Sharded weights are gathered in each pass, and their gradients scattered.
  double passUs(double computeUs, double gathers, double scatters) const {
    if (!shardsWeights)
      return computeUs;
    double bytes = gathers * all.weightBytes +
                   scatters * all.accumulatorBytes / (ranks.replicas.reduceInBf16 ? 2 : 1);
    double us = ranks.collectiveUs(0, GPIPE_DATA_GROUP, Collective::AllGather,
                                   std::llround((1 - all.ofExperts) * bytes / stages));
    if (mesh.expert > 1 && mesh.copies() > mesh.expert)
      us += ranks.collectiveUs(0, GPIPE_EXPERT_DATA_GROUP, Collective::AllGather,
                               std::llround(all.ofExperts * bytes / stages));
    return std::max(computeUs, us) +
           costOfOverlap(ranks, 0, GPIPE_DATA_GROUP) * std::min(computeUs, us);
  }

  double endOfStepUs(double forwardUs, double backwardUs) const {
    constexpr int kBuckets = 8;
    double updateUs = all.updateUs / stages / shardCount();
    if (shardsWeights)
      return updateUs;
    auto divide = [&](double bytes) {
      return std::pair(std::llround((1 - all.ofExperts) * bytes / stages),
                       std::llround(all.ofExperts * bytes / stages));
    };
    StepTraffic traffic{.buckets = kBuckets};
    std::tie(traffic.weightBytes, traffic.expertWeightBytes) = divide(all.trainedBytes);
    std::tie(traffic.accumulatorBytes[GPIPE_DATA_GROUP],
             traffic.accumulatorBytes[GPIPE_EXPERT_DATA_GROUP]) = divide(all.accumulatorBytes);
    return updateUs + exposedCollectiveUs(ranks, 0, traffic, forwardUs, backwardUs);
  }

  const Mesh &mesh;
  const Ranks &ranks;
  const Footprint &all;
  double stages, microBatches;
  bool shardsWeights;
};

} // namespace

const Ranks &MeshForecaster::place(const Mesh &mesh) const {
  Replicas own{mesh.replicas,     mesh.sharding == Mesh::Sharding::Optimizer,
               reducesInBf16,
               /*adjacent=*/true, mesh.tensor,
               mesh.context,      mesh.expert};
  auto sizesOf = [](const Replicas &x) {
    return std::array{x.count, x.tensor, x.context, x.expert};
  };
  if (std::vector<Device> kinds;
      !placed || placed->size() != mesh.stages || sizesOf(placed->replicas) != sizesOf(own))
    placed = placeRanks(cluster, mesh.stages, own, memoryBytes, kinds);
  placed->replicas = own;
  return *placed;
}

Footprint MeshForecaster::footprintOn(const Mesh &mesh, const Ranks &ranks) const {
  // Amdahl's law, through the whole and the probe.
  auto shareOn = [&](const Probe &probe, int size, double Footprint::*total) {
    if (size == 1 || whole.*total == 0)
      return 1.0;
    double undivided =
        (probe.footprint.*total / whole.*total - 1.0 / probe.ranks) / (1 - 1.0 / probe.ranks);
    return std::lerp(1.0 / size, 1.0, std::max(undivided, 0.0));
  };
  Footprint own = whole;
  for (auto total : {&Footprint::forwardUs, &Footprint::backwardUs, &Footprint::updateUs,
                     &Footprint::heaviestUnitUs, &Footprint::weightBytes, &Footprint::trainedBytes,
                     &Footprint::stateBytes, &Footprint::accumulatorBytes, &Footprint::keptBytes,
                     &Footprint::scratchBytes, &Footprint::cutBytes})
    own.*total *= shareOn(tensor, mesh.tensor, total) * shareOn(context, mesh.context, total) *
                  shareOn(expert, mesh.expert, total);
  if (mesh.expert > 1) {
    double left = shareOn(expert, mesh.expert, &Footprint::weightBytes);
    own.ofExperts = std::clamp((1 - left) / (mesh.expert - 1) / left, 0.0, 1.0);
  }

  // Collectives scale like one on the values at a cut.
  auto scaled = [&](const Probe &probe, gpipe_group group, Collective collective, double bytes,
                    double probeBytes) {
    std::vector<int> first(probe.ranks);
    std::iota(first.begin(), first.end(), 0);
    return ranks.groups[0][group].size() == 1
               ? 0
               : probe.footprint.collectiveUs *
                     cluster.collectiveUs(collective, bytes, ranks.groups[0][group]) /
                     cluster.collectiveUs(collective, probeBytes, first);
  };
  double bytes = whole.cutBytes;
  own.collectiveUs =
      scaled(tensor, GPIPE_TENSOR_GROUP, Collective::AllGather, bytes / mesh.context, bytes) +
      scaled(context, GPIPE_CONTEXT_GROUP, Collective::AllToAll, bytes / mesh.context / mesh.tensor,
             bytes / context.ranks) +
      scaled(expert, GPIPE_EXPERT_GROUP, Collective::AllToAll, bytes / mesh.context, bytes);
  return own;
}

Forecast MeshForecaster::forecast(const Mesh &mesh) const {
  const Ranks &ranks = place(mesh);
  return StageForecast(mesh, ranks, footprintOn(mesh, ranks),
                       std::ceil(static_cast<double>(microBatches) / mesh.replicas))
      .run();
}

double MeshForecaster::idealUs() const {
  return (static_cast<double>(microBatches) * (whole.forwardUs + whole.backwardUs) +
          whole.updateUs) /
         cluster.size();
}

} // namespace gpipe
