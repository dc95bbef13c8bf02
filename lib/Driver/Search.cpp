#include "Driver/Search.h"

#include "Frontend/ImportModel.h"
#include "Support/Findings.h"
#include "nn/NN.h"

#include <set>

using namespace mlir;

namespace gpipe {
namespace {

/// Every size is tried if that means no more sizes, and no more forward kernels in all, than this.
constexpr size_t kMostSizes = 12, kMostUnits = 2000;

/// Batch normalisation would train differently on pieces, so it takes a flag to split it.
bool needsWholeBatch(ModuleOp module) {
  return module->hasAttr(nn::kSampleMixer) || module->hasAttr(kHasBatchNorm);
}

class SizeSearch {
public:
  SizeSearch(Model &model, const Job &job) : model(model), job(job) {}

  Attempt run(double stepToBeat) && {
    bool isFree = start(stepToBeat);
    if (isFree && job.options.microBatches == 0)
      tryOtherSizes();
    return finish();
  }

  Attempt resume(Attempt first) && {
    candidates = first.search.candidates;
    best = std::move(first);
    tryOtherSizes();
    return finish();
  }

private:
  Attempt finish() {
    best.search.candidates = std::move(candidates);
    return std::move(best);
  }

  /// Plans the likeliest size. Returns whether the model could take others.
  bool start(double stepToBeat) {
    const CompileOptions &options = job.options;
    Choices choices{};
    ModuleOp module;
    auto lowerWith = [&](Split split) {
      choices = choose(options, job.cluster, model.signature, split);
      module = model.lower(options, choices);
    };
    bool isFree = !model.signature.fixedBatch || options.batch > 0;
    try {
      lowerWith(Split::ForStages);
      if (options.microBatches == 0 && choices.microBatches() > 1 && needsWholeBatch(module))
        lowerWith(Split::Whole);
    } catch (const FixedBatchError &) {
      lowerWith(Split::AsExported);
      isFree = false;
    }
    if (auto mixer = module->getAttrOfType<StringAttr>(nn::kSampleMixer);
        mixer && (choices.microBatchSize != choices.batch || choices.replicas > 1))
      throw Error("the batch cannot be split, since its samples are not independent at ",
                  mixer.str(), "; use --batch ", model.signature.fixedBatch.value_or(choices.batch),
                  " --micro-batches 1", choices.replicas > 1 ? " --replicas 1" : "");
    best = plan(choices, module, stepToBeat);
    return isFree && !needsWholeBatch(module);
  }

  Attempt plan(const Choices &choices, ModuleOp module, double stepToBeat) {
    const CompileOptions &options = job.options;
    Attempt attempt{choices, module.clone()};
    attempt.planner = std::make_unique<ModulePlanner>(
        *attempt.module, PlanRequest{.cluster = job.cluster,
                                     .stages = choices.stages,
                                     .atMost = options.stages == 0,
                                     .forCuda = choices.target != Target::Cpu,
                                     .offloadsOptimizer = options.offloadOptimizer,
                                     .batch = choices.batch,
                                     .memoryBytes = options.memoryBytes,
                                     .profile = options.profile,
                                     .schedule = options.schedule,
                                     .actions = job.actions,
                                     .chunks = options.chunks,
                                     .recompute = parseRecompute(options.recompute),
                                     .pins = options.pins,
                                     .cuts = options.cuts,
                                     .saved = job.saved,
                                     .modules = &model.modules,
                                     .replicas = {choices.replicas, options.shardOptimizer,
                                                  options.reducePrecision == "bf16"}});
    if (job.onlyAsksIfItFits)
      attempt.search.best = attempt.planner->findLeanest(/*onlyIfItFits=*/true);
    else
      attempt.search = attempt.planner->search(stepToBeat);
    llvm::append_range(candidates, attempt.search.candidates);
    return attempt;
  }

  /// Returns whether the search should go on in this direction.
  bool tryPieces(int64_t pieces) {
    CompileOptions options = job.options;
    options.microBatches = pieces;
    options.batch = best.choices.batch;
    try {
      Choices choices = choose(options, job.cluster, model.signature, Split::ForStages);
      if (!triedSizes.insert(choices.microBatchSize).second)
        return true;
      ModuleOp module = model.lower(options, choices);
      if (module->hasAttr(nn::kSampleMixer))
        return false;
      Attempt attempt = plan(choices, module, best.fits() ? best.search.best.stepUs : kAnyStep);
      bool isSmaller = choices.microBatchSize < best.choices.microBatchSize;
      if (best.fits() ? !attempt.search.best.beats(best.search.best)
                      : !attempt.fits() && !isSmaller)
        return false;
      best = std::move(attempt);
      return true;
    } catch (const PassFailure &) {
      throw;
    } catch (const Error &) {
      return false; // The model or the flags do not suit this size, and one that they do is known.
    }
  }

  void tryOtherSizes() {
    int64_t batch = best.choices.share(), first = best.choices.microBatches();
    int64_t most = std::min(batch, kMostMicroBatches);
    triedSizes.insert(best.choices.microBatchSize);
    std::map<int64_t, int64_t> piecesBySize;
    for (int64_t pieces = 1; pieces <= most; ++pieces)
      piecesBySize.try_emplace(llvm::divideCeilSigned(batch, pieces), pieces);
    if (piecesBySize.size() <= kMostSizes &&
        piecesBySize.size() * best.planner->units() <= kMostUnits) {
      for (auto [size, pieces] : piecesBySize)
        tryPieces(pieces);
      return;
    }

    // Smaller micro-batches shrink the bubble and the memory, and larger ones fill the device, so
    // the step has about one minimum.
    for (int64_t pieces = first; pieces < most;)
      if (pieces = std::min(2 * pieces, most); !tryPieces(pieces))
        break;
    if (best.choices.microBatches() == first && best.fits())
      for (int64_t pieces = first / 2; pieces >= 1 && tryPieces(pieces);)
        pieces /= 2;
  }

  Model &model;
  const Job &job;
  Attempt best;
  std::set<int64_t> triedSizes;
  std::vector<PlanSearch::Candidate> candidates;
};

} // namespace

Attempt searchSizes(Model &model, const Job &job) { return searchSizes(model, job, kAnyStep); }

Attempt searchSizes(Model &model, const Job &job, double stepToBeat) {
  return SizeSearch(model, job).run(stepToBeat);
}

Attempt searchOtherSizes(Model &model, const Job &job, Attempt first) {
  return SizeSearch(model, job).resume(std::move(first));
}

bool splitsFreely(Model &model, const Job &job) {
  try {
    Choices choices = choose(job.options, job.cluster, model.signature, Split::ForStages);
    return !needsWholeBatch(model.lower(job.options, choices));
  } catch (const FixedBatchError &) {
    return false;
  }
}

} // namespace gpipe
