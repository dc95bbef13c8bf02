#include "Passes.h"

#include "Codegen/Emitters.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;

namespace gpipe {
namespace {

namespace generated {
#define GEN_PASS_REGISTRATION
#include "gpipe/Passes.h.inc"
} // namespace generated

struct PipelineFlags : PassPipelineOptions<PipelineFlags> {
  PipelineOptions defaults;
  Option<std::string> loss{*this, "loss", llvm::cl::desc("As for --nn-attach-loss; none to infer")};
  Option<std::string> optimizer{*this, "optimizer", llvm::cl::init(defaults.optimizer.optimizer)};
  Option<int> stages{*this, "stages", llvm::cl::init(defaults.plan.stages)};
  Option<std::string> device{*this, "device", llvm::cl::init(defaults.plan.device)};
  Option<std::string> schedule{*this, "schedule", llvm::cl::init(defaults.schedule.schedule)};
  Option<std::string> devices{*this, "devices"};
  Option<int64_t> memory{*this, "memory"};
  Option<int> chunks{*this, "chunks"};
  Option<std::string> recompute{*this, "recompute", llvm::cl::init(defaults.plan.recompute)};
  Option<int64_t> batch{*this, "batch", llvm::cl::init(defaults.schedule.batch)};
  Option<std::string> precision{*this, "precision", llvm::cl::init(defaults.precision.precision)};
  Option<bool> offloadOptimizer{*this, "offload-optimizer"};
  Option<int> replicas{*this, "replicas", llvm::cl::init(1)};
  Option<bool> shardOptimizer{*this, "shard-optimizer"};
  Option<bool> reduceInBf16{*this, "reduce-in-bf16"};
  Option<bool> cuda{*this, "cuda", llvm::cl::desc("Use what only the CUDA runtime has")};
};

} // namespace

void buildImportedPipeline(OpPassManager &passes, const PipelineOptions &options) {
  OpPassManager &imported = passes.nest<nn::ModelOp>();
  imported.addPass(createCanonicalizerPass());
  imported.addPass(createCSEPass());
  imported.addPass(createRecognizePass());
  imported.addPass(createSinkTransposesPass());
  if (!options.loss.empty())
    passes.addPass(createAttachLossPass({options.loss}));
}

void buildLoweringPipeline(OpPassManager &passes, const PipelineOptions &options) {
  bool trains = !options.loss.empty();
  OpPassManager &models = passes.nest<nn::ModelOp>();
  models.addPass(createRecognizeAttentionPass());
  // Weights times a small scale would leave the range of float16.
  if (trains && options.precision.precision != "f16")
    models.addPass(createFoldScalesPass());
  if (!options.forCuda)
    models.addPass(createMultiplyPatchesPass());
  if (trains)
    models.addPass(createAutodiffPass({.scaleLoss = options.precision.precision == "f16"}));
  if (options.forCuda)
    models.addPass(createFormEpiloguesPass());
  if (trains) {
    models.addPass(createRecomputeElementwisePass());
    models.addPass(createApplyOptimizerPass(options.optimizer));
  }
  models.addPass(createDecomposePass());
  models.addPass(createCSEPass());
  models.addPass(createBoundIndicesPass());
  models.addPass(createLegalizeViewsPass());
  models.addPass(createPrecisionPass(options.precision));
  passes.addPass(createFusePass());
}

void buildPlannedPipeline(OpPassManager &passes, const PipelineOptions &options) {
  passes.nest<pipe::ProgramOp>().addPass(createRecomputePass());
  passes.nest<pipe::ProgramOp>().addPass(createPartitionPass());
  passes.addPass(createShardOptimizerPass());
  if (options.forCuda)
    passes.addPass(createFuseHorizontallyPass());
  OpPassManager &planned = passes.nest<pipe::ProgramOp>();
  planned.addPass(createReplicatePass());
  planned.addPass(createSchedulePass(options.schedule));
  planned.addPass(createOrderTransfersPass());
  planned.addPass(createAllocatePass());
  if (options.verifies)
    planned.addPass(createVerifyPass());
}

void buildPipeline(OpPassManager &passes, const PipelineOptions &options) {
  buildImportedPipeline(passes, options);
  buildLoweringPipeline(passes, options);
  passes.addPass(createPlanPass(options.plan));
  buildPlannedPipeline(passes, options);
}

void registerPasses() {
  generated::registerPasses();
  registerCanonicalizerPass();
  registerCSEPass();
  PassPipelineRegistration<PipelineFlags>(
      "gpipe-pipeline", "Runs every pass between importing and emitting",
      [](OpPassManager &passes, const PipelineFlags &flags) {
        buildPipeline(passes, {.loss = flags.loss,
                               .optimizer = {flags.optimizer},
                               .plan = {.stages = flags.stages,
                                        .device = flags.cuda ? "gpu" : flags.device.getValue(),
                                        .devices = flags.devices,
                                        .memory = flags.memory,
                                        .batch = flags.batch,
                                        .schedule = flags.schedule,
                                        .chunks = flags.chunks,
                                        .recompute = flags.recompute,
                                        .offloadOptimizer = flags.offloadOptimizer,
                                        .replicas = flags.replicas,
                                        .shardOptimizer = flags.shardOptimizer,
                                        .reduceInBf16 = flags.reduceInBf16},
                               .schedule = {flags.schedule, flags.batch},
                               .precision = {flags.precision},
                               .forCuda = flags.cuda || flags.device == "gpu"});
      });
}

DialectRegistry allDialects() {
  DialectRegistry registry;
  registry.insert<nn::NNDialect, pipe::PipeDialect, arith::ArithDialect, math::MathDialect>();
  registerCpuDialects(registry);
  return registry;
}

} // namespace gpipe
