# Each folder is a library, and includes only the folders that it names here, all of which come
# before it. test/e2e/test_layers.py holds the sources to that.

find_package(Protobuf REQUIRED CONFIG)
find_package(ONNX REQUIRED CONFIG)
find_package(nlohmann_json 3.11 REQUIRED)
set(json nlohmann_json::nlohmann_json)
set(onnx ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)

gpipe_tablegen(gpipe_passes_generated Passes.td gpipe Passes.h.inc -gen-pass-decls)
include(Cost/CostData.cmake)
include(Driver/Toolchain.cmake)

# Plain C++, with no IR. They take LLVM as MLIR links it: a second, static copy beside the shared
# library would have globals of its own.
gpipe_library(Support PLAIN LINK gpipe_formats MLIRSupport ${json})
gpipe_library(Solver PLAIN USES Support)
gpipe_library(Cost PLAIN USES Support LINK ${CMAKE_DL_LIBS})

# From a file to the nn dialect.
gpipe_library(Onnx USES Support LINK gpipe_nn ${onnx})
gpipe_library(Import USES Onnx)
gpipe_library(Export USES Import)
gpipe_library(Batching USES Import LINK MLIRPass)

# From nn to kernels.
gpipe_library(Views LINK gpipe_nn)
gpipe_library(Autodiff USES Support LINK gpipe_nn MLIRPass)
gpipe_library(Transforms USES Autodiff Batching Views)
gpipe_library(Frontend USES Transforms)
gpipe_library(Lengths USES Batching Views)
gpipe_library(Generation USES Lengths)
gpipe_library(Splitting USES Batching Solver)
gpipe_library(Quantization USES Views LINK MLIRPass)
gpipe_library(Routines USES Cost LINK gpipe_pipe MLIRPass MLIRArithDialect MLIRMathDialect)
gpipe_library(Fusion USES Routines Views)

# The passes that apply a plan, and then the planner, which tries its candidates on them.
gpipe_library(Partition USES Cost LINK gpipe_pipe MLIRPass)
gpipe_library(Sharding USES Support LINK gpipe_pipe MLIRPass)
gpipe_library(Schedule USES Support LINK gpipe_pipe MLIRPass)
gpipe_library(Memory USES Routines Schedule)
gpipe_library(Verify USES Support LINK gpipe_pipe MLIRPass)
gpipe_library(Plan USES Fusion Memory Partition Schedule Sharding Solver)

# From a planned program to text and code.
gpipe_library(Report USES Plan)
gpipe_library(CostGraph PLAIN USES Solver Support)
gpipe_library(Codegen USES Routines
  LINK MLIRTransforms MLIRArithToLLVM MLIRControlFlowToLLVM MLIRFuncToLLVM MLIRMathToLLVM
       MLIRMathTransforms MLIRSCFToControlFlow MLIRUBToLLVM MLIRVectorToLLVM
       MLIRBuiltinToLLVMIRTranslation MLIRLLVMToLLVMIRTranslation MLIRTargetLLVMIRExport)
# MLIR brings all of a shared LLVM, and of a static one only the parts that it uses itself.
if(NOT LLVM_LINK_LLVM_DYLIB)
  llvm_map_components_to_libnames(code_generator nativecodegen passes)
  target_link_libraries(gpipe_Codegen PUBLIC ${code_generator})
endif()

gpipe_library(Pipeline USES Codegen Frontend Generation Plan Quantization Splitting Verify)
gpipe_library(Driver USES Pipeline Report LINK MLIRParser)
gpipe_library(Calibrate USES Driver)
