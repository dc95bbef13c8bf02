// The compiler's passes, and the pipeline that runs them all.

#pragma once

#include "pipe/Pipe.h"

#include "mlir/Pass/Pass.h"

namespace gpipe {

#define GEN_PASS_DECL
#include "gpipe/Passes.h.inc"

/// On a launch that is repeated on devices that differ: its `cost_us` for each rank.
inline constexpr llvm::StringLiteral kCostsByRank = "pipe.costs_by_rank";

struct PipelineOptions {
  /// Empty for a program that only infers.
  std::string loss;
  ApplyOptimizerPassOptions optimizer;
  PlanPassOptions plan;
  SchedulePassOptions schedule;
  PrecisionPassOptions precision;
  /// Whether to use what only the CUDA runtime has, epilogues and fused launches, and cuDNN for all
  /// convolutions.
  bool forCuda = false;
  /// Off for a plan that is only measured.
  bool verifies = true;
};

/// From an imported model to programs that the emitters take.
void buildPipeline(mlir::OpPassManager &passes, const PipelineOptions &options);

/// Its parts: up to the loss, on to fused kernels, and what follows the plan.
void buildImportedPipeline(mlir::OpPassManager &passes, const PipelineOptions &options);
void buildLoweringPipeline(mlir::OpPassManager &passes, const PipelineOptions &options);
void buildPlannedPipeline(mlir::OpPassManager &passes, const PipelineOptions &options);

/// Makes each pass, and `--gpipe-pipeline`, available by name.
void registerPasses();

/// The dialects that gpipe's IR may hold.
mlir::DialectRegistry allDialects();

} // namespace gpipe
