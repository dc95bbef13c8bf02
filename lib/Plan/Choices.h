// Fills in what the user left to the compiler.

#pragma once

#include "Cost/Devices/Cluster.h"
#include "Support/Options.h"
#include "pipe/Pipe.h"

namespace gpipe {

using pipe::Target;

/// What a model's inputs say of its batch.
struct BatchFacts {
  /// The one number of samples that the graph takes, and the size that --dim gave the batch.
  std::optional<int64_t> fixed, bound;
  /// Whether any input has an axis of samples.
  bool hasAxis = true;
};

/// Keeps the bubble under a fifth of the step.
inline constexpr int64_t kMicroBatchesForStage = 4;

/// Among how many ranks a model's ops and weights are divided, as far as that changes its kernels.
struct Divisions {
  auto operator<=>(const Divisions &) const = default;

  int tensor, context, expert, weightShards, vocabularyParts;
};

struct Choices {
  Target target;
  int stages, replicas;
  int64_t batch, microBatchSize;
  int tensor = 1, context = 1, expert = 1;
  bool shardsWeights = false, splitsVocabulary = false;

  /// Takes the five above from the flags.
  void divideAs(const CompileOptions &options);
  Divisions divisions() const {
    return {tensor, context, expert, shardsWeights ? replicas * context : 1,
            splitsVocabulary ? stages : 1};
  }
  int ranksOfStage() const { return replicas * tensor * context; }

  /// The samples and the micro-batches of one replica.
  int64_t share() const { return (batch + replicas - 1) / replicas; }
  int64_t microBatches() const { return (share() + microBatchSize - 1) / microBatchSize; }
  /// The micro-batches of all replicas.
  int64_t pieces() const { return microBatches() * replicas; }
};

/// The flags that say what `choices` has of the mesh.
CompileOptions withChoices(CompileOptions options, const Choices &choices);

/// The ranks of a stage, as far as the flags give them. Throws UsageError if they are too many.
int ranksOfStage(const CompileOptions &options);

/// How a batch is cut into micro-batches, unless the flags say otherwise.
enum class Split : uint8_t { ForStages, Whole, AsExported };

/// `name` is that of --target, or empty. Without a `cluster`, for this host.
Target chooseTarget(const std::string &name, const std::optional<Cluster> &cluster);

/// Unless the flags or the model fix it, enough to fill this many stages in each replica.
int64_t chooseBatch(const CompileOptions &options, const BatchFacts &facts, int stages = 1);

/// Without a `cluster`, for this host.
Choices choose(const CompileOptions &options, const std::optional<Cluster> &cluster,
               const BatchFacts &facts, Split split);

} // namespace gpipe
