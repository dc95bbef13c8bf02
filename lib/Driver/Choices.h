// Fills in what the user left to the compiler.

#pragma once

#include "Cost/Devices/Cluster.h"
#include "Driver/Driver.h"
#include "Onnx/Signature.h"

namespace gpipe {

enum class Target : uint8_t { Cpu, Cuda, CudaEmulated };

/// Keeps the bubble under a fifth of the step.
inline constexpr int64_t kMicroBatchesForStage = 4;

struct Choices {
  Target target;
  int stages, replicas;
  int64_t batch, microBatchSize;

  /// The samples and the micro-batches of one replica.
  int64_t share() const { return (batch + replicas - 1) / replicas; }
  int64_t microBatches() const { return (share() + microBatchSize - 1) / microBatchSize; }
  /// The micro-batches of all replicas.
  int64_t pieces() const { return microBatches() * replicas; }
};

/// How a batch is cut into micro-batches, unless the flags say otherwise.
enum class Split : uint8_t { ForStages, Whole, AsExported };

/// Unless the flags or the model fix it, enough to fill this many stages in each replica.
int64_t chooseBatch(const CompileOptions &options, const Signature &signature, int stages = 1);

/// Without a `cluster`, for this host.
Choices choose(const CompileOptions &options, const std::optional<Cluster> &cluster,
               const Signature &signature, Split split);

} // namespace gpipe
