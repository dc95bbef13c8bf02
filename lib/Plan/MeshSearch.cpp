// Divides a set of devices into a mesh. All meshes get a forecast, and the best of those a plan.

#include "Plan/MeshForecast.h"
#include "Plan/Search.h"
#include "formats/Error.h"

#include <map>

namespace gpipe {
namespace {

using Sharding = Mesh::Sharding;

/// With no more forward kernels than this on all devices together, every mesh of stages and
/// replicas alone is planned, at every size.
constexpr int kMostUnitsForAll = 2000;
/// Bounds the time of the search: the forward kernels of all the meshes that are planned.
constexpr int kMostPlannedUnits = 10'000, kLeastPlans = 3, kMostPlans = 12;
/// How far a forecast may be above the step of a plan, and its memory above a cap that is enough.
constexpr double kForecastSlack = 1.08, kFullnessSlack = 1.05;
/// A split vocabulary is tried where each stage would have so many kernels, enough for the body
/// too.
constexpr int kUnitsBesideAPart = 12;
/// About the most that another size of micro-batch gains.
constexpr double kSizeGain = 1.2;

/// Whatever describes a pipeline asks for one, on all the devices.
bool leavesMeshOpen(const PlanRequest &request) {
  const CompileOptions &options = request.options;
  return request.cluster && request.cluster->size() > 1 && !request.saved && options.stages == 0 &&
         options.microBatches == 0 && options.schedule == "auto" && options.chunks == 0 &&
         options.pins.empty() && options.cuts.empty();
}

/// Each of these changes the order of sums or adds collectives to the passes, so it must gain 1%.
double handicapOf(const Mesh &mesh) {
  return 1 + 0.01 * ((mesh.tensor > 1) + (mesh.context > 1) + (mesh.expert > 1) +
                     (mesh.sharding == Sharding::Weights) + mesh.splitsVocabulary);
}

bool isPlain(const Mesh &mesh) { return handicapOf(mesh) == 1; }

/// The divisors of `count`, or the `given` one.
std::vector<int> sizesWithin(int count, int given) {
  std::vector<int> sizes;
  for (int size = 1; size <= count; ++size)
    if (count % size == 0 && (given == 0 || size == given))
      sizes.push_back(size);
  return sizes;
}

class MeshSearch {
public:
  MeshSearch(PlannableModel &model, const PlanRequest &request)
      : model(model), request(request), options(request.options), devices(request.cluster->size()),
        batch(chooseBatch(options, model.batch)),
        size(llvm::divideCeilSigned(batch, kMicroBatchesForStage * devices)) {}

  Attempt run() && {
    keepsBatchWhole = model.batch.fixed && options.batch == 0;
    keepsBatchWhole = keepsBatchWhole || !splitsFreely(model, withMesh({}, size));
    search();
    if (!best && (size > 1 || !hasSplitOps)) {
      size = 1;
      hasSplitOps = true;
      search();
    }
    if (!best)
      return forecasts.empty() ? searchSizes(model, request) : findClosest();
    if (!triesAll && !keepsBatchWhole)
      best = searchOtherSizes(model, withMesh(chosen, 0), std::move(*best));
    best = tradeForMemory(model, withMesh(chosen, 0), std::move(*best));
    outcomes[chosen] = outcomeOf(chosen, *best);
    for (const auto &[mesh, forecast] : forecasts)
      outcomes.try_emplace(mesh, mesh,
                           mayFit(mesh) ? std::optional(expectedUs(mesh)) : std::nullopt,
                           MeshOutcome::Forecast);
    llvm::append_range(best->search.meshes, llvm::make_second_range(outcomes));
    best->search.mesh = chosen;
    return std::move(*best);
  }

private:
  /// With a `size` of 0, the micro-batch is left open.
  PlanRequest withMesh(const Mesh &mesh, int64_t size) const {
    PlanRequest result = request;
    CompileOptions &own = result.options;
    // The planner takes fewer stages where there are too few kernels, unless their number is given.
    own.stages = mesh.stages * mesh.copies() * mesh.tensor == devices && !mesh.splitsVocabulary
                     ? 0
                     : mesh.stages;
    own.replicas = mesh.replicas;
    own.tensorParallel = mesh.tensor;
    own.contextParallel = mesh.context;
    own.expertParallel = mesh.expert;
    own.shardOptimizer = mesh.sharding == Sharding::Optimizer;
    own.shardWeights = mesh.sharding == Sharding::Weights;
    own.splitVocabulary = mesh.splitsVocabulary;
    if (keepsBatchWhole)
      return result;
    own.batch = batch;
    if (size > 0)
      own.microBatches =
          std::min(llvm::divideCeilSigned(batch, size * mesh.replicas), kMostMicroBatches);
    return result;
  }

  /// One stage, which is lowered and priced, but not planned.
  Attempt probe(const Mesh &mesh) {
    return searchSizes(model, withMesh(mesh, size), /*stepToBeat=*/0);
  }

  /// Adds those that differ in what they shard, and in the vocabulary.
  void addVariants(Mesh mesh, std::vector<Mesh> &meshes) const {
    bool trains = !options.loss.empty() && !options.hasCallersLoss(), hasCopies = mesh.copies() > 1;
    Sharding least = options.shardWeights
                         ? Sharding::Weights
                         : (options.shardOptimizer ? Sharding::Optimizer : Sharding::None);
    for (Sharding sharding : {Sharding::None, Sharding::Optimizer, Sharding::Weights}) {
      if (hasCopies && trains ? sharding < least : sharding != least)
        continue;
      mesh.sharding = sharding;
      mesh.splitsVocabulary = options.splitVocabulary;
      meshes.push_back(mesh);
      mesh.splitsVocabulary = true;
      if (!options.splitVocabulary && !options.generate && trains && options.optimizer != "lamb" &&
          mesh.stages > 1 &&
          mesh.stages <= std::min<int64_t>(model.words, units / kUnitsBesideAPart))
        meshes.push_back(mesh);
    }
  }

  std::vector<Mesh> listMeshes(bool withSplitOps) const {
    auto degrees = [&](int count, int given) {
      return sizesWithin(count, given == 0 && !withSplitOps ? 1 : given);
    };
    std::vector<Mesh> meshes;
    for (int tensor : degrees(devices, options.tensorParallel))
      for (int context :
           degrees(devices / tensor, std::max<int>(options.contextParallel, options.generate)))
        for (int replicas : sizesWithin(devices / tensor / context, options.replicas))
          for (int expert : sizesWithin(replicas, options.expertParallel))
            if (replicas <= (keepsBatchWhole ? 1 : batch) &&
                (options.expertParallel > 0 || std::max<int64_t>(model.experts, 1) % expert == 0))
              addVariants(
                  {devices / tensor / context / replicas, replicas, tensor, context, expert},
                  meshes);
    std::erase_if(meshes, [&](const Mesh &mesh) { return mesh.stages > units; });
    return meshes;
  }

  void forecastAll() {
    Attempt whole = probe({});
    units = whole.planner->units();
    triesAll = units * devices <= kMostUnitsForAll;
    MeshForecaster forecaster(
        *request.cluster, options.memoryBytes, options.reducePrecision == "bf16",
        llvm::divideCeilSigned(batch, whole.choices.microBatchSize), whole.planner->footprint());
    auto forecast = [&](const std::vector<Mesh> &meshes) {
      // An axis is probed at the largest of its sizes that stays within a host.
      auto probeAxis = [&](MeshForecaster::Probe &axis, int Mesh::*degree) {
        for (const Mesh &mesh : meshes)
          if (mesh.*degree > axis.ranks &&
              (axis.ranks == 1 || request.cluster->hostOf(mesh.*degree - 1) == 0)) {
            axis.ranks = mesh.*degree;
            axis.footprint = {};
          }
        Mesh alone;
        alone.*degree = axis.ranks;
        alone.replicas = alone.expert;
        if (axis.ranks > 1 && axis.footprint.forwardUs == 0)
          axis.footprint = probe(alone).planner->footprint();
      };
      probeAxis(forecaster.tensor, &Mesh::tensor);
      probeAxis(forecaster.context, &Mesh::context);
      probeAxis(forecaster.expert, &Mesh::expert);
      for (const Mesh &mesh : meshes)
        forecasts.insert_or_assign(mesh, forecaster.forecast(mesh));
    };
    forecasts.clear();
    forecast(listMeshes(/*withSplitOps=*/false));
    bool leavesLittle = llvm::any_of(llvm::make_second_range(forecasts), [&](Forecast x) {
      return x.fullness < 1 / kFullnessSlack && x.stepUs < kForecastSlack * forecaster.idealUs();
    });
    hasSplitOps |= !leavesLittle;
    if (model.canSplitOps && hasSplitOps)
      forecast(listMeshes(/*withSplitOps=*/true));
  }

  /// The forecast, corrected by the plans with the same ops, or else by those with the best one's.
  double expectedUs(const Mesh &mesh) const {
    auto known = corrections.find(mesh.splits());
    if (known == corrections.end())
      known = corrections.find(chosen.splits());
    return forecasts.at(mesh).stepUs * (known == corrections.end() ? 1 : known->second);
  }

  bool mayFit(const Mesh &mesh) const {
    auto known = tooFull.find(mesh.splits());
    return forecasts.at(mesh).fullness < (known == tooFull.end() ? kFullnessSlack : known->second);
  }

  double stepToBeat(const Mesh &mesh) const {
    return best ? best->search.best.stepUs * handicapOf(chosen) / handicapOf(mesh) : kAnyStep;
  }

  static MeshOutcome outcomeOf(const Mesh &mesh, const Attempt &attempt) {
    MeshOutcome outcome{mesh};
    if (attempt.fits())
      outcome.stepUs = attempt.search.best.stepUs;
    else
      for (const PlanSearch::Candidate &candidate : attempt.search.candidates)
        if (candidate.stepUs && (!outcome.stepUs || candidate.stepUs < outcome.stepUs))
          outcome = {mesh, candidate.stepUs, MeshOutcome::LowerBound};
    return outcome;
  }

  void plan(const Mesh &mesh) {
    Attempt attempt =
        searchSizes(model, withMesh(mesh, size), triesAll ? kAnyStep : stepToBeat(mesh));
    std::optional<double> stepUs = outcomeOf(mesh, attempt).stepUs;
    std::array ops = mesh.splits();
    if (!stepUs)
      tooFull[ops] = std::min(forecasts.at(mesh).fullness,
                              tooFull.try_emplace(ops, kFullnessSlack).first->second);
    else
      corrections[ops] = std::min(*stepUs / forecasts.at(mesh).stepUs,
                                  corrections.try_emplace(ops, kAnyStep).first->second);
    if (triesAll && !keepsBatchWhole &&
        (isPlain(mesh) || stepUs.value_or(kAnyStep) < kSizeGain * stepToBeat(mesh)))
      attempt = searchOtherSizes(model, withMesh(mesh, 0), std::move(attempt));
    outcomes[mesh] = outcomeOf(mesh, attempt);
    if (attempt.fits() && attempt.search.best.stepUs < stepToBeat(mesh) * (1 - 1e-9)) {
      best = std::move(attempt);
      chosen = mesh;
    }
  }

  std::optional<Mesh> mostPromising() const {
    std::optional<Mesh> next;
    double least = kAnyStep;
    for (const auto &[mesh, forecast] : forecasts)
      if (double us = expectedUs(mesh) * handicapOf(mesh);
          us < least && !outcomes.contains(mesh) && mayFit(mesh) &&
          expectedUs(mesh) < kForecastSlack * stepToBeat(mesh))
        std::tie(next, least) = std::pair(mesh, us);
    return next;
  }

  void search() {
    outcomes.clear();
    tooFull.clear();
    forecastAll();
    if (forecasts.empty())
      return;
    for (const auto &[mesh, forecast] : forecasts)
      if (triesAll && isPlain(mesh))
        plan(mesh);
    for (int plans = std::clamp(kMostPlannedUnits / units, kLeastPlans, kMostPlans); plans > 0;
         --plans)
      if (std::optional<Mesh> next = mostPromising())
        plan(*next);
    if (Mesh leanest = byFullness().front(); !best && !outcomes.contains(leanest))
      plan(leanest);
  }

  std::vector<Mesh> byFullness() const {
    std::vector<Mesh> meshes;
    llvm::append_range(meshes, llvm::make_first_range(forecasts));
    std::ranges::stable_sort(meshes, {}, [&](const Mesh &x) { return forecasts.at(x).fullness; });
    return meshes;
  }

  /// A forecast takes all stages to be alike, so the one that it calls leanest may not be.
  Attempt findClosest() {
    std::vector<Mesh> meshes = byFullness();
    meshes.resize(
        std::min<size_t>(meshes.size(), std::clamp(kMostUnitsForAll / units, 1, kLeastPlans)));
    std::optional<Attempt> closest;
    int64_t leastMissing = 0;
    for (const Mesh &mesh : meshes) {
      Attempt attempt = searchSizes(model, withMesh(mesh, size));
      if (attempt.fits() || meshes.size() == 1)
        return attempt;
      int64_t missing = attempt.planner->findLeanest().missingBytes;
      if (!closest || missing < leastMissing) {
        closest = std::move(attempt);
        leastMissing = missing;
      }
    }
    return std::move(*closest);
  }

  PlannableModel &model;
  const PlanRequest &request;
  const CompileOptions &options;
  int devices, units = 1;
  /// The size is that of the micro-batches with which meshes are compared.
  int64_t batch, size;
  bool keepsBatchWhole = false, triesAll = false;
  /// Whether meshes that split ops are considered.
  bool hasSplitOps = false;
  std::map<Mesh, Forecast> forecasts;
  std::map<Mesh, MeshOutcome> outcomes;
  /// By their splits: a planned step over its forecast, and a fullness that did not
  /// fit.
  std::map<std::array<int, 3>, double> corrections, tooFull;
  Mesh chosen;
  std::optional<Attempt> best;
};

} // namespace

Attempt searchMeshes(PlannableModel &model, const PlanRequest &request) {
  if (leavesMeshOpen(request))
    return MeshSearch(model, request).run();
  return tradeForMemory(model, request, searchSizes(model, request));
}

} // namespace gpipe
