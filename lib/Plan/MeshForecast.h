// Forecasts a mesh's step from a few footprints, in a small part of the time that planning it
// takes.

#pragma once

#include "Plan/Footprint.h"
#include "Plan/Mesh.h"
#include "Plan/Ranks.h"

namespace gpipe {

struct Forecast {
  double stepUs;
  /// The least that a rank needs, over its cap.
  double fullness;
};

class MeshForecaster {
public:
  /// The footprint of the model when `ranks` on one axis split it.
  struct Probe {
    int ranks = 1;
    Footprint footprint;
  };

  /// `microBatches` are those of all replicas, at the size of the footprints.
  MeshForecaster(const Cluster &cluster, int64_t memoryBytes, bool reducesInBf16,
                 int64_t microBatches, const Footprint &whole)
      : cluster(cluster), memoryBytes(memoryBytes), reducesInBf16(reducesInBf16),
        microBatches(microBatches), whole(whole) {}

  /// A mesh that splits ops on an axis needs its probe.
  Forecast forecast(const Mesh &mesh) const;
  /// With all devices always busy, and no traffic.
  double idealUs() const;

  Probe tensor, context, expert;

private:
  const Ranks &place(const Mesh &mesh) const;
  Footprint footprintOn(const Mesh &mesh, const Ranks &ranks) const;

  const Cluster &cluster;
  int64_t memoryBytes;
  bool reducesInBf16;
  int64_t microBatches;
  Footprint whole;
  /// Meshes that differ only in what they shard come one after another.
  mutable std::optional<Ranks> placed;
};

} // namespace gpipe
