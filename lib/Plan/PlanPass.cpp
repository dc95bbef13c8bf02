// Runs the planner on text IR, at the one micro-batch size that it has.

#include "Plan/ModulePlanner.h"
#include "formats/Error.h"

using namespace mlir;

namespace gpipe {

#define GEN_PASS_DEF_PLANPASS
#include "gpipe/Passes.h.inc"

namespace {

struct PlanPass : impl::PlanPassBase<PlanPass> {
  explicit PlanPass(CompileOptions options = optionsOfPasses("")) : options(std::move(options)) {}

  LogicalResult initializeOptions(StringRef text,
                                  function_ref<LogicalResult(const Twine &)> fail) override {
    constexpr StringLiteral kPrint = "print-estimates";
    printsEstimates = text.consume_front(kPrint);
    try {
      options = optionsOfPasses(text);
    } catch (const Error &error) {
      return fail(error.what());
    }
    return success();
  }

  void plan(ModuleOp module) const {
    pipe::ProgramOp main = pipe::mainProgramOf(module);
    int64_t size = main ? main.getMicroBatchSizeAttr().getInt() : 1;
    if (options.devices.size() > 1)
      throw UsageError("a pass plans for one set of devices");
    PlanRequest request =
        listRequests(options, {.fixed = size}, [](StringRef) { return true; }).front();
    CompileOptions &settled = request.options;
    int replicas = std::max(settled.replicas, 1);
    settled.stages = std::max(settled.stages, 1);
    Choices choices{chooseTarget(settled.target, request.cluster), settled.stages, replicas,
                    settled.batch > 0 ? settled.batch : size * replicas, size};
    choices.divideAs(settled);
    ModulePlanner planner(module, request, choices);
    PlanSearch search = planner.search();
    if (!search.best.fits())
      throw Error("no plan fits: ", planner.describeShortfall(planner.findLeanest()));
    planner.record(search);
    if (printsEstimates)
      for (auto [rank, estimate] : llvm::enumerate(search.best.estimates))
        emitRemark(module.getLoc())
            << concat("rank ", rank, ": ", estimate.peakBytes, " bytes, ", std::fixed,
                      estimate.busyUs, " us, ", estimate.buckets, " buckets");
  }

  void runOnOperation() override {
    try {
      plan(getOperation());
    } catch (const std::exception &error) {
      emitError(getOperation().getLoc(), describeFailure(error));
      signalPassFailure();
    }
  }

  CompileOptions options;
  bool printsEstimates = false;
};

} // namespace

CompileOptions optionsOfPasses(StringRef text) {
  CompileOptions options{.target = "cpu"};
  for (const std::string &word : parsePassOptions(text, options))
    if (word == "cuda" || word == "cuda=true")
      options.target = "cuda";
    else
      throw UsageError("there is no option ", quote(word));
  return options;
}

std::unique_ptr<Pass> createPlanPass(CompileOptions options) {
  return std::make_unique<PlanPass>(std::move(options));
}

} // namespace gpipe
