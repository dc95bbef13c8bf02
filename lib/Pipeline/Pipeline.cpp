#include "Pipeline/Pipeline.h"

#include "Codegen/Emitters.h"
#include "Plan/ModulePlanner.h"
#include "formats/Error.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;

namespace gpipe {
namespace {

/// Enough that a prompt's GEMMs are not bound by reading the weights. More would only hold up the
/// requests that decode beside it.
constexpr int64_t kGenerationRowsOnGpus = 512, kGenerationRowsOnCpus = 256;

namespace generated {
#define GEN_PASS_REGISTRATION
#include "gpipe/Passes.h.inc"
} // namespace generated

LogicalResult addWholePipeline(OpPassManager &manager, StringRef text,
                               function_ref<LogicalResult(const Twine &)> fail) try {
  CompileOptions options = optionsOfPasses(text);
  const pipe::TargetInfo &target = infoOf(chooseTarget(options.target, std::nullopt));
  auto add = [&](Passes passes) {
    for (std::unique_ptr<Pass> &pass : passes)
      manager.addPass(std::move(pass));
  };
  manager.setNesting(OpPassManager::Nesting::Implicit);
  manager.addPass(createLowerModesPass());
  add(passesUpToLoss(options.loss, options.stepOutputs));
  add(passesUpToKernels(options, target));
  manager.addPass(createPlanPass(options));
  add(passesAfterPlan(target));
  return success();
} catch (const Error &error) {
  return fail(error.what());
}

} // namespace

Passes passesUpToLoss(const std::string &loss, ArrayRef<std::string> kept) {
  Passes passes;
  passes.push_back(createCanonicalizerPass());
  passes.push_back(createCSEPass());
  passes.push_back(createRecognizePass());
  passes.push_back(createSinkTransposesPass());
  if (!loss.empty() && loss != kCallersLoss)
    passes.push_back(createAttachLossPass({loss, llvm::to_vector_of<std::string>(kept)}));
  return passes;
}

Passes passesUpToKernels(const CompileOptions &options, const pipe::TargetInfo &target) {
  bool trains = !options.loss.empty(), isF16 = options.precision == "f16";
  if (options.precision == "fp8" && !target.isCuda)
    throw UsageError("--precision fp8 is for GPUs; use --target cuda, or --precision bf16");
  Passes passes;
  passes.push_back(createRecognizeAttentionPass());
  passes.push_back(createBoundIndicesPass());
  if (options.generate)
    passes.push_back(createDeriveGenerationPass(
        {.slots =
             llvm::divideCeilSigned(std::max<int64_t>(options.batch, 1), options.replicaCount()),
         .rows = target.isCuda ? kGenerationRowsOnGpus : kGenerationRowsOnCpus,
         .cacheTokens = options.cacheTokens}));
  if (options.skipPadding)
    passes.push_back(createSkipPaddingPass());
  int tensor = std::max(options.tensorParallel, 1), context = std::max(options.contextParallel, 1);
  // The caller's tensors stay on their devices, where no packing can be found for them.
  if (!options.hasCallersLoss())
    passes.push_back(createPackPass({tensor, context}));
  // Weights times a small scale would leave the range of float16.
  if (!isF16)
    passes.push_back(createFoldScalesPass({target.hasEpilogues()}));
  passes.push_back(createMultiplyPatchesPass({.fewChannelsOnly = !target.prefersGemms()}));
  if (options.splitVocabulary && options.stages > 1)
    passes.push_back(createSplitVocabularyPass({options.stages}));
  if (context > 1)
    passes.push_back(createSplitOpsPass({"context", context}));
  if (tensor > 1)
    passes.push_back(createSplitOpsPass({"tensor", tensor}));
  if (target.isCuda && !options.precision.empty() && options.precision != "f32")
    passes.push_back(createFoldTapsPass());
  // In fp8, a GEMM's shape and readers decide whether it is rounded, and joining changes both.
  bool joinsGemms = target.isCuda && options.precision != "fp8";
  int copies = options.replicaCount() * context;
  bool shardsWeights = options.shardWeights && copies > 1;
  if (joinsGemms && trains)
    passes.push_back(createJoinThinGemmsPass());
  if (trains)
    passes.push_back(createAutodiffPass({.scaleLoss = isF16 && !options.hasCallersLoss()}));
  passes.push_back(createChunkLossPass());
  if (options.expertParallel > 1)
    passes.push_back(createSpreadExpertsPass({options.expertParallel}));
  passes.push_back(createEncodeWeightsPass());
  if (target.hasEpilogues())
    passes.push_back(createFormEpiloguesPass());
  if (joinsGemms && !trains && !shardsWeights)
    passes.push_back(createJoinWeightsPass());
  passes.push_back(createDecomposePass());
  if (trains)
    passes.push_back(createRecomputeElementwisePass());
  if (shardsWeights)
    passes.push_back(createShardWeightsPass({copies}));
  if (trains)
    passes.push_back(createApplyOptimizerPass({options.optimizer}));

  passes.push_back(createCSEPass());
  if (target.hasPartialSums())
    passes.push_back(createSplitColumnSumsPass());
  passes.push_back(createLegalizeViewsPass());
  passes.push_back(createStoreBytesPass());
  passes.push_back(
      createPrecisionPass({options.precision.empty() ? "f32" : options.precision,
                           options.shardWeights && options.reducePrecision == "bf16"}));
  if (options.precision == "fp8")
    passes.push_back(createFormFp8Pass());
  if (options.generate)
    passes.push_back(createAddCachesPass());
  passes.push_back(createFusePass());
  passes.push_back(createBoundRowsPass());
  return passes;
}

Passes passesAfterPlan(const pipe::TargetInfo &target) {
  Passes passes = passesApplyingPlan(target);
  if (target.isCuda)
    passes.push_back(createRelaxArithmeticPass());
  passes.push_back(createVerifyPass());
  return passes;
}

void registerPasses() {
  generated::registerPasses();
  registerCanonicalizerPass();
  registerCSEPass();
  registerPassPipeline(
      "gpipe-pipeline",
      "Runs every pass between importing and emitting, with the options of --pipe-plan",
      addWholePipeline, [](auto) {});
}

DialectRegistry allDialects() {
  DialectRegistry registry;
  registry.insert<nn::NNDialect, pipe::PipeDialect, arith::ArithDialect, math::MathDialect>();
  registerCpuDialects(registry);
  return registry;
}

} // namespace gpipe
