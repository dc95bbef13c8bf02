find_package(Protobuf REQUIRED CONFIG)
find_package(ONNX REQUIRED CONFIG)

gpipe_mlir_library(gpipe_import
  Import/Compositions.cpp Import/DetOp.cpp Import/EinsumOp.cpp Import/GridSampleOp.cpp
  Import/PoolingOps.cpp Import/RecurrentOps.cpp Import/ScatterOps.cpp Import/TopKOp.cpp
  Import/TrigonometricOps.cpp Import/Window.cpp Import/ControlFlow.cpp
  Import/BatchTracking.cpp Import/ElementwiseOps.cpp Import/GraphImporter.cpp Import/Import.cpp
  Import/IndexingOps.cpp Import/LayerOps.cpp Import/Modules.cpp Import/Node.cpp Import/OnnxFile.cpp
  Import/ReductionOps.cpp Import/ResizeOp.cpp Import/ShapeOps.cpp Import/Signature.cpp
  Import/StoredTensors.cpp Import/TrainingOps.cpp
  Import/Definitions.cpp Import/FixedInputs.cpp Import/FusedAttentionOps.cpp
  Import/FusedLayerOps.cpp Import/NodeImporter.cpp Import/NodeOrder.cpp Import/Pooling.cpp
  Import/SequenceOps.cpp Import/TypeOps.cpp Import/Types.cpp
  Import/GraphIndex.cpp Import/KnownValues.cpp Import/MapOverSamples.cpp Import/Rebatch.cpp
  Import/ResizeBatch.cpp Import/TensorRoles.cpp Import/TrainingMode.cpp Import/Twins.cpp
  Import/LossGraph.cpp Import/Export.cpp Import/TunedWeights.cpp
  Import/BatchImporter.cpp Import/BatchStrides.cpp Import/Counterparts.cpp Import/SampleOffsets.cpp
  Import/SplitLoss.cpp Import/WholeBatch.cpp Import/BufferUpdates.cpp Import/DeclaredTypes.cpp
  Import/FxRecords.cpp Import/GpipeDomain.cpp Import/MergedWeights.cpp Import/ModelWriter.cpp
  LINK gpipe_nn gpipe_formats)
target_link_libraries(gpipe_import PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)

# The solvers are plain C++ over plain structs.
add_library(gpipe_solvers STATIC Memory/Packing.cpp)
include(Cost/Sources.cmake)
include(Partition/Sources.cmake)
include(Schedule/Sources.cmake)
target_sources(gpipe_solvers PRIVATE
  Plan/Cutter.cpp Plan/Drops.cpp Plan/Fitter.cpp Plan/Planner.cpp Plan/Ranks.cpp Plan/Reasons.cpp
  Plan/StageCosts.cpp)
target_link_libraries(gpipe_solvers PRIVATE MLIRSupport) # For LLVM's containers.

gpipe_tablegen(gpipe_passes_generated "${PROJECT_SOURCE_DIR}/include/gpipe/Passes.td" gpipe
  Passes.h.inc -gen-pass-decls)

gpipe_mlir_library(gpipe_passes
  Autodiff/ApplyOptimizer.cpp Autodiff/Autodiff.cpp Autodiff/RecomputeElementwise.cpp
  Codegen/Bundles.cpp Codegen/RowPasses.cpp Codegen/Cpu/EmitObject.cpp Codegen/Cpu/Vectorize.cpp
  Codegen/Cuda/EmitCuda.cpp Codegen/Cuda/Expressions.cpp Codegen/Cuda/KernelPrinter.cpp
  Codegen/Cuda/Mapping.cpp
  Codegen/Host/CText.cpp Codegen/Host/EmitHost.cpp
  Codegen/Host/Routines.cpp Memory/Workspace.cpp
  Cost/CpuLoops.cpp Cost/Describe.cpp Cost/PrintCosts.cpp Cost/Profile.cpp
  Fusion/Clusters.cpp Fusion/Fuse.cpp Fusion/KernelBuilder.cpp Fusion/Layout.cpp
  Fusion/LegalizeViews.cpp Fusion/LibraryCalls.cpp Fusion/ScalarOps.cpp
  Schedule/OrderTransfers.cpp Schedule/SchedulePass.cpp Schedule/Timeline.cpp Schedule/VerifyPass.cpp
  Memory/Allocate.cpp Partition/Bundle.cpp Partition/Partition.cpp Pipeline.cpp
  Partition/Replicate.cpp Partition/ShardOptimizer.cpp Partition/UpdateKernels.cpp
  Codegen/Host/Buffers.cpp Schedule/OrderCollectives.cpp
  Memory/Recompute.cpp Plan/ModulePlanner.cpp Plan/Pins.cpp Plan/PlanPass.cpp Plan/ProgramGraph.cpp
  Plan/Record.cpp
  Transforms/AttachLoss.cpp Transforms/BoundIndices.cpp Transforms/Bounds.cpp Transforms/Decompose.cpp
  Transforms/FoldScales.cpp Transforms/FormEpilogues.cpp Transforms/Losses.cpp
  Transforms/Precision.cpp Transforms/Probabilities.cpp
  Transforms/AddAdapters.cpp Transforms/MultiplyPatches.cpp Transforms/Recognize.cpp
  Transforms/RecognizeAttention.cpp Transforms/SinkTransposes.cpp Fusion/Transposes.cpp
  LINK gpipe_pipe gpipe_report gpipe_solvers MLIRPass MLIRTransforms
       MLIRArithToLLVM MLIRControlFlowToLLVM MLIRFuncToLLVM MLIRMathToLLVM MLIRMathTransforms
       MLIRSCFToControlFlow MLIRUBToLLVM MLIRVectorToLLVM
       MLIRBuiltinToLLVMIRTranslation MLIRLLVMToLLVMIRTranslation MLIRTargetLLVMIRExport)
# MLIR brings all of a shared LLVM, and of a static one only the parts that it uses itself.
if(NOT LLVM_LINK_LLVM_DYLIB)
  llvm_map_components_to_libnames(code_generator nativecodegen passes)
  target_link_libraries(gpipe_passes PUBLIC ${code_generator})
endif()

# A plan's text, JSON and page need no IR.
find_package(nlohmann_json 3.11 REQUIRED)
add_library(gpipe_report STATIC
  Report/Charts.cpp Report/Html.cpp Report/Json.cpp Report/ModuleNames.cpp Report/SavedPlan.cpp
  Report/Text.cpp Report/Words.cpp)
# LLVM as MLIR links it: a second, static copy beside the shared library would have globals of its own.
target_link_libraries(gpipe_report PUBLIC gpipe_solvers MLIRSupport
  PRIVATE nlohmann_json::nlohmann_json)

add_library(gpipe_profiled STATIC Profiled/Print.cpp Profiled/Read.cpp Profiled/Solve.cpp)
target_link_libraries(gpipe_profiled PRIVATE gpipe_report nlohmann_json::nlohmann_json)

include(Driver/Toolchain.cmake)
gpipe_mlir_library(gpipe_driver
  Driver/BundleFolder.cpp Driver/Installation.cpp
  Driver/Choices.cpp Driver/Driver.cpp Driver/Jobs.cpp Driver/Model.cpp Driver/Project.cpp
  Driver/Remedies.cpp Driver/Search.cpp Driver/Toolchain.cpp Driver/Translate.cpp
  Driver/Layouts.cpp Driver/Lora.cpp Driver/Objective.cpp Report/Summarize.cpp
  LINK gpipe_import gpipe_passes gpipe_report MLIRParser ${CMAKE_DL_LIBS})

add_library(gpipe_calibrate STATIC
  Calibrate/Calibrate.cpp Calibrate/ProbeGraph.cpp Calibrate/Probes.cpp Calibrate/Workbench.cpp)
target_link_libraries(gpipe_calibrate PRIVATE gpipe_driver ONNX::onnx_proto protobuf::libprotobuf)
