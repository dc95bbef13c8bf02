#include "Plan/Choices.h"

#include "Cost/Devices/Gpus.h"
#include "formats/Error.h"

#include "llvm/Support/MathExtras.h"
#include "llvm/Support/Threading.h"

#include <algorithm>

namespace gpipe {
namespace {

constexpr int64_t kDefaultBatch = 8;
/// Further cores go to the stages' thread teams, which have no bubble.
constexpr int kMostDefaultCpuStages = 2;

int countGpus() { return static_cast<int>(listGpus().size()); }

int countDevices(Target target) {
  if (target == Target::Cuda)
    return std::max(countGpus(), 1);
  return std::min<int>(llvm::hardware_concurrency().compute_thread_count(), kMostDefaultCpuStages);
}

int64_t chooseMicroBatchSize(const CompileOptions &options, const BatchFacts &facts,
                             const Choices &choices, bool splits) {
  if (choices.replicas > choices.batch)
    throw UsageError("a batch of ", choices.batch, " cannot feed ", choices.replicas,
                     " replicas; give a larger --batch");
  if (options.microBatches > choices.share())
    throw UsageError(
        "a batch of ", choices.batch, " cannot make ", options.microBatches, " micro-batches",
        choices.replicas > 1 ? concat(" for each of ", choices.replicas, " replicas") : "");
  if (std::optional<int64_t> fixed = facts.fixed) {
    if (choices.batch != *fixed && !facts.hasAxis)
      throw Error("the model's inputs have no batch axis in common, so --batch cannot change them");
    if (options.batch == 0 && options.microBatches == 0)
      return choices.share();
  }
  int64_t pieces = splits && choices.stages > 1 ? kMicroBatchesForStage * choices.stages : 1;
  return llvm::divideCeilSigned(choices.share(),
                                options.microBatches > 0 ? options.microBatches : pieces);
}

} // namespace

void Choices::divideAs(const CompileOptions &options) {
  tensor = std::max(options.tensorParallel, 1);
  context = std::max(options.contextParallel, 1);
  expert = std::max(options.expertParallel, 1);
  if (options.replicaCount() % expert != 0)
    throw UsageError("--expert-parallel ", expert, " must divide the ", options.replicas,
                     " replicas");
  shardsWeights = options.shardWeights;
  splitsVocabulary = options.splitVocabulary;
  if (options.generate && (context > 1 || splitsVocabulary))
    throw UsageError("--generate cannot take ",
                     context > 1 ? "--context-parallel" : "--split-vocabulary",
                     "; use --tensor-parallel or more --stages");
  if (splitsVocabulary && options.optimizer == "lamb" && !options.loss.empty())
    throw UsageError("--optimizer lamb needs each weight's norm on one stage, so it cannot take "
                     "--split-vocabulary");
}

CompileOptions withChoices(CompileOptions options, const Choices &choices) {
  options.stages = choices.stages;
  options.replicas = choices.replicas;
  options.tensorParallel = choices.tensor > 1 ? choices.tensor : 0;
  options.contextParallel = choices.context > 1 ? choices.context : 0;
  options.expertParallel = choices.expert > 1 ? choices.expert : 0;
  options.shardWeights = choices.shardsWeights;
  options.splitVocabulary = choices.splitsVocabulary;
  return options;
}

int ranksOfStage(const CompileOptions &options) {
  int64_t ranks = 1;
  for (int size : {options.replicaCount(), options.tensorParallel, options.contextParallel})
    ranks *= std::max(size, 1);
  if (ranks > kMostRanks)
    throw UsageError("--replicas, --tensor-parallel and --context-parallel make more than ",
                     kMostRanks, " ranks");
  return static_cast<int>(ranks);
}

Target chooseTarget(const std::string &name, const std::optional<Cluster> &cluster) {
  for (const pipe::TargetInfo &info : pipe::kTargets)
    if (info.name == name)
      return info.target;
  return (cluster ? !cluster->device(0).isCpu : countGpus() > 0) ? Target::Cuda : Target::Cpu;
}

int64_t chooseBatch(const CompileOptions &options, const BatchFacts &facts, int stages) {
  if (options.batch > 0 && facts.bound.value_or(options.batch) != options.batch)
    throw UsageError("--batch and --dim give the batch different sizes");
  if (facts.bound == 0)
    throw UsageError("--dim gives the batch a size of 0");
  if (options.batch > 0)
    return options.batch;
  int64_t pieces = std::max<int64_t>(options.microBatches, 1);
  int64_t least = std::max(kDefaultBatch, kMicroBatchesForStage * stages);
  return facts.fixed.value_or(facts.bound.value_or(llvm::divideCeilSigned(least, pieces) * pieces *
                                                   options.replicaCount()));
}

Choices choose(const CompileOptions &options, const std::optional<Cluster> &cluster,
               const BatchFacts &facts, Split split) {
  Choices choices{chooseTarget(options.target, cluster), options.stages, options.replicaCount(),
                  chooseBatch(options, facts)};
  choices.divideAs(options);
  int width = ranksOfStage(options);
  if (choices.stages == 0)
    choices.stages =
        std::max((cluster ? cluster->size() : countDevices(choices.target)) / width, 1);
  if (int64_t{choices.stages} * width > kMostRanks)
    throw UsageError(choices.stages, " stages by ", width,
                     width == choices.replicas ? " replicas" : " ranks", " are more than ",
                     kMostRanks, " ranks");

  choices.microBatchSize = chooseMicroBatchSize(options, facts, choices, split == Split::ForStages);
  if (std::optional<int64_t> fixed = facts.fixed; fixed && split == Split::AsExported)
    if (options.microBatches == 0 ||
        options.microBatches == llvm::divideCeilSigned(choices.share(), *fixed))
      choices.microBatchSize = *fixed;

  // With one micro-batch or one request, stages take turns. That still spreads a model over GPUs'
  // memory.
  bool takesTurns =
      choices.microBatchSize >= choices.share() || (options.generate && options.loss.empty());
  if (options.stages == 0 && !cluster && choices.target != Target::Cuda && options.pins.empty() &&
      options.cuts.empty() && takesTurns)
    choices.stages = 1;
  return choices;
}

} // namespace gpipe
