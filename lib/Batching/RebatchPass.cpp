// Changes the batch size of models in text IR, as the importer does for a fixed batch.

#include "Batching/Rebatch.h"
#include "PassErrors.h"
#include "Passes.h"
#include "formats/Error.h"

using namespace mlir;

namespace gpipe {

#define GEN_PASS_DEF_REBATCHPASS
#include "gpipe/Passes.h.inc"

namespace {

struct RebatchPass : impl::RebatchPassBase<RebatchPass> {
  using Base::Base;

  void rebatch(ModuleOp module) {
    if (size < 1)
      throw Error("a micro-batch needs at least one sample");
    std::optional<OnnxFile> file;
    if (!weights.empty())
      file.emplace(weights.getValue());
    bool trains = module.lookupSymbol(names::kTrain) != nullptr;
    for (auto model : module.getOps<nn::ModelOp>()) {
      KnownValues known(file ? &*file : nullptr, trains);
      if (model.getMicroBatchSize() == 1)
        mapOverSamples(model, size);
      else if (std::optional<ResizeObstacle> obstacle = resizeBatch(model, size, known))
        throw Error("the batch cannot be changed, since ", describe(obstacle->op), " ",
                    obstacle->reason);
    }
  }

  void runOnOperation() override {
    if (failed(diagnoseErrors(getOperation(), [&] { rebatch(getOperation()); })))
      signalPassFailure();
  }
};

} // namespace
} // namespace gpipe
