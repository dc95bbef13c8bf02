// Divides a set of devices into stages and replicas.

#include "Plan/Search.h"

#include "formats/Error.h"

namespace gpipe {
namespace {

/// With no more forward kernels than this on all devices together, every mesh tries every size.
constexpr int kMostUnitsForAll = 2000;

/// Whatever describes a pipeline asks for one, on all the devices.
bool leavesMeshOpen(const PlanRequest &request) {
  const CompileOptions &options = request.options;
  return request.cluster && request.cluster->size() > 1 && !request.saved && options.stages == 0 &&
         options.replicas == 0 && options.microBatches == 0 && options.schedule == "auto" &&
         options.chunks == 0 && options.pins.empty() && options.cuts.empty();
}

class MeshSearch {
public:
  MeshSearch(PlannableModel &model, const PlanRequest &request)
      : model(model), request(request), devices(request.cluster->size()),
        batch(chooseBatch(request.options, model.batch)) {}

  Attempt run() && {
    int64_t likelySize = llvm::divideCeilSigned(batch, kMicroBatchesForStage * devices);
    if (!splitsFreely(model, withMesh(devices, likelySize)))
      return searchSizes(model, request);
    tryMeshes(likelySize);
    if (!best && likelySize > 1)
      tryMeshes(1);
    if (!best)
      return searchSizes(model, request);
    int replicas = best->choices.replicas;
    bool shards = best->planner->ranks().replicas.shardOptimizer;
    if (!triesEverySize)
      best = searchOtherSizes(model, withMesh(devices / replicas, 0, shards), std::move(*best));
    if (shards && !request.options.shardOptimizer)
      best->search.unsharded = unsharded.at(devices / replicas);
    for (const auto &[stages, mesh] : meshes)
      best->search.meshes.push_back(mesh);
    return std::move(*best);
  }

private:
  /// Without a `size`, the micro-batch is left open.
  PlanRequest withMesh(int stages, int64_t size = 0, bool shards = false) const {
    PlanRequest result = request;
    result.options.shardOptimizer |= shards;
    result.options.batch = batch;
    result.options.replicas = devices / stages;
    if (size > 0)
      result.options.microBatches = std::min(
          llvm::divideCeilSigned(batch, size * result.options.replicas), kMostMicroBatches);
    return result;
  }

  Attempt search(int stages, int64_t size, bool shards) {
    Attempt attempt = searchSizes(model, withMesh(stages, size, shards),
                                  best && !triesEverySize ? best->search.best.stepUs : kAnyStep);
    triesEverySize = attempt.planner->units() * devices <= kMostUnitsForAll;
    if (triesEverySize)
      attempt = searchOtherSizes(model, withMesh(stages, 0, shards), std::move(attempt));
    return attempt;
  }

  /// Sharding the optimizer frees memory and shortens the update, but nothing hides its gather.
  Attempt tryMesh(int stages, int64_t size) {
    Attempt whole = search(stages, size, /*shards=*/false);
    if (stages == devices || request.options.loss.empty() || request.options.shardOptimizer)
      return whole;
    unsharded[stages] = outcomeOf(whole);
    Attempt sharded = search(stages, size, /*shards=*/true);
    bool gains = sharded.fits() && (!whole.fits() || sharded.search.best.beats(whole.search.best));
    return std::move(gains ? sharded : whole);
  }

  /// More stages add to the bubble, but need less recomputation and reduce fewer gradients each. So
  /// the step has about one minimum.
  void tryMeshes(int64_t size) {
    for (int stages = 1; stages <= devices; ++stages) {
      if (devices % stages != 0 || devices / stages > batch)
        continue;
      Attempt attempt = tryMesh(stages, size);
      int units = attempt.planner->units();
      meshes[stages] = outcomeOf(attempt);
      if (attempt.fits() && (!best || attempt.search.best.beats(best->search.best)))
        best = std::move(attempt);
      else if (best && !triesEverySize)
        break;
      if (stages >= units)
        break;
    }
  }

  static PlanSearch::Mesh outcomeOf(const Attempt &attempt) {
    PlanSearch::Mesh mesh{attempt.planner->ranks().size(), attempt.choices.replicas};
    if (attempt.fits())
      mesh.stepUs = attempt.search.best.stepUs;
    else
      for (const PlanSearch::Candidate &candidate : attempt.search.candidates)
        if (candidate.stepUs && (!mesh.stepUs || candidate.stepUs < mesh.stepUs))
          std::tie(mesh.stepUs, mesh.isBound) = std::pair(candidate.stepUs, true);
    return mesh;
  }

  PlannableModel &model;
  const PlanRequest &request;
  int devices;
  int64_t batch;
  bool triesEverySize = false;
  std::optional<Attempt> best;
  /// By stages.
  std::map<int, PlanSearch::Mesh> meshes, unsharded;
};

} // namespace

Attempt searchMeshes(PlannableModel &model, const PlanRequest &request) {
  // Without --batch, a model with a fixed batch keeps its own shapes.
  if (!leavesMeshOpen(request) || (model.batch.fixed && request.options.batch == 0))
    return searchSizes(model, request);
  return MeshSearch(model, request).run();
}

} // namespace gpipe
