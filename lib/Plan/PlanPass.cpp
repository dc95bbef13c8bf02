// Runs the planner on text IR.

#include "Passes.h"
#include "Plan/ModulePlanner.h"
#include "formats/Error.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_PLANPASS
#include "gpipe/Passes.h.inc"

namespace {

struct PlanPass : impl::PlanPassBase<PlanPass> {
  using Base::Base;

  void plan(ModuleOp module) {
    if (device != "cpu" && device != "gpu")
      throw UsageError("unknown device ", quote(device.getValue()));
    PlanRequest request{.stages = stages,
                        .atMost = atMost,
                        .forCuda = device == "gpu",
                        .offloadsOptimizer = offloadOptimizer,
                        .batch = batch,
                        .memoryBytes = memory,
                        .schedule = schedule.empty() ? "1f1b" : schedule.getValue(),
                        .chunks = chunks,
                        .recompute = parseRecompute(recompute.getValue()),
                        .replicas = {replicas, shardOptimizer, reduceInBf16}};
    if (!devices.empty())
      request.cluster = parseDevices(devices);
    ModulePlanner planner(module, std::move(request));
    PlanSearch search = planner.search();
    if (!search.best.fits())
      throw Error("no plan fits: ", planner.describeShortfall(planner.findLeanest()));
    planner.record(search);
    if (printEstimates)
      for (auto [rank, estimate] : llvm::enumerate(search.best.estimates))
        emitRemark(module.getLoc())
            << concat("rank ", rank, ": ", estimate.peakBytes, " bytes, ", std::fixed,
                      estimate.busyUs, " us, ", estimate.buckets, " buckets");
    if (!schedule.empty())
      return;
    for (auto program : module.getOps<pipe::ProgramOp>()) {
      program.removeScheduleAttr();
      program.removeActionsAttr();
      program.removeStepUsAttr();
    }
  }

  void runOnOperation() override {
    try {
      plan(getOperation());
    } catch (const std::exception &error) {
      emitError(getOperation().getLoc(), describeFailure(error));
      signalPassFailure();
    }
  }
};

} // namespace
} // namespace gpipe
