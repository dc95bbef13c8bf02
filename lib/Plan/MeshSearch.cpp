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
    if (!triesEverySize)
      best = searchOtherSizes(model, withMesh(devices / best->choices.replicas), std::move(*best));
    for (const auto &[stages, mesh] : meshes)
      best->search.meshes.push_back(mesh);
    return std::move(*best);
  }

private:
  /// Without a `size`, the micro-batch is left open.
  PlanRequest withMesh(int stages, int64_t size = 0) const {
    PlanRequest result = request;
    result.options.batch = batch;
    result.options.replicas = devices / stages;
    if (size > 0)
      result.options.microBatches = std::min(
          llvm::divideCeilSigned(batch, size * result.options.replicas), kMostMicroBatches);
    return result;
  }

  /// More stages add to the bubble, but need less recomputation and reduce fewer gradients each. So
  /// the step has about one minimum.
  void tryMeshes(int64_t size) {
    for (int stages = 1; stages <= devices; ++stages) {
      if (devices % stages != 0 || devices / stages > batch)
        continue;
      Attempt attempt = searchSizes(model, withMesh(stages, size),
                                    best && !triesEverySize ? best->search.best.stepUs : kAnyStep);
      int units = attempt.planner->units();
      triesEverySize = units * devices <= kMostUnitsForAll;
      if (triesEverySize)
        attempt = searchOtherSizes(model, withMesh(stages), std::move(attempt));
      note(attempt);
      if (attempt.fits() && (!best || attempt.search.best.beats(best->search.best)))
        best = std::move(attempt);
      else if (best && !triesEverySize)
        break;
      if (stages >= units)
        break;
    }
  }

  void note(const Attempt &attempt) {
    PlanSearch::Mesh mesh{attempt.planner->ranks().size(), attempt.choices.replicas};
    if (attempt.fits())
      mesh.stepUs = attempt.search.best.stepUs;
    else
      for (const PlanSearch::Candidate &candidate : attempt.search.candidates)
        if (candidate.stepUs && (!mesh.stepUs || candidate.stepUs < mesh.stepUs))
          std::tie(mesh.stepUs, mesh.isBound) = std::pair(candidate.stepUs, true);
    meshes[mesh.stages] = mesh;
  }

  PlannableModel &model;
  const PlanRequest &request;
  int devices;
  int64_t batch;
  bool triesEverySize = false;
  std::optional<Attempt> best;
  /// By stages.
  std::map<int, PlanSearch::Mesh> meshes;
};

} // namespace

Attempt searchMeshes(PlannableModel &model, const PlanRequest &request) {
  // Without --batch, a model with a fixed batch keeps its own shapes.
  if (!leavesMeshOpen(request) || (model.batch.fixed && request.options.batch == 0))
    return searchSizes(model, request);
  return MeshSearch(model, request).run();
}

} // namespace gpipe
