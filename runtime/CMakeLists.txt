# The runtime that compiled programs link. It builds alone, on hosts without MLIR or ONNX.

if(NOT PROJECT_NAME)
  cmake_minimum_required(VERSION 3.25)
  project(gpipe_runtime LANGUAGES C CXX)
  include(../cmake/Options.cmake)
endif()

find_package(CLI11 2.4 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)

add_library(gpipe_formats STATIC
  formats/Array.cpp formats/Checkpoint.cpp formats/Error.cpp formats/Files.cpp formats/Npy.cpp
  formats/Safetensors.cpp formats/Zip.cpp)
target_include_directories(gpipe_formats PUBLIC . include)
target_link_libraries(gpipe_formats PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)

add_library(gpipe_runtime_core STATIC
  core/DataSet.cpp core/Executor.cpp core/Inference.cpp core/Main.cpp core/Rank.cpp core/Run.cpp
  core/Staging.cpp core/Team.cpp core/Training.cpp)
target_link_libraries(gpipe_runtime_core PUBLIC gpipe_formats Threads::Threads PRIVATE CLI11::CLI11)

find_package(dnnl 3 CONFIG)
if(dnnl_FOUND)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  add_library(gpipe_runtime_cpu STATIC
    cpu/CpuPlatform.cpp cpu/Exchange.cpp cpu/Kernels.cpp cpu/OneDnn.cpp)
  target_link_libraries(gpipe_runtime_cpu PUBLIC gpipe_formats PRIVATE DNNL::dnnl OpenMP::OpenMP_CXX)
endif()

include(cuda/Toolkit.cmake)
if(NOT GPIPE_HAS_CUDA)
  message(NOTICE "No CUDA toolkit with cuDNN and NCCL was found, so the CUDA targets are left out.")
  return()
endif()

# Both CUDA targets link these very objects. Only the kernels' compiler and the libraries differ.
add_library(gpipe_runtime_cuda STATIC
  cuda/Communicator.cpp cuda/Convolution.cpp cuda/CudaPlatform.cpp cuda/Matmul.cpp)
target_include_directories(gpipe_runtime_cuda SYSTEM PUBLIC ${GPIPE_CUDA_INCLUDE_DIRS})
target_link_libraries(gpipe_runtime_cuda PUBLIC gpipe_formats)

add_custom_command(OUTPUT Kernels.cu.o
  COMMAND ${GPIPE_NVCC_COMMAND} -Werror all-warnings "-I${CMAKE_CURRENT_SOURCE_DIR}"
          "-I${CMAKE_CURRENT_SOURCE_DIR}/include" -MD -MF Kernels.cu.d
          -c "${CMAKE_CURRENT_SOURCE_DIR}/cuda/Kernels.cu" -o Kernels.cu.o
  DEPENDS cuda/Kernels.cu
  DEPFILE Kernels.cu.d
  VERBATIM)
add_library(gpipe_runtime_cuda_kernels STATIC Kernels.cu.o)
set_target_properties(gpipe_runtime_cuda_kernels PROPERTIES LINKER_LANGUAGE CXX)

add_library(gpipe_emulator STATIC
  cuda/Kernels.cu emulator/CublasLt.cpp emulator/Cudart.cpp emulator/Cudnn.cpp emulator/Grid.cpp
  emulator/Machine.cpp emulator/Nccl.cpp)
set_source_files_properties(cuda/Kernels.cu PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-include;${CMAKE_CURRENT_SOURCE_DIR}/include/gpipe/emulated.h")
target_include_directories(gpipe_emulator SYSTEM PUBLIC ${GPIPE_CUDA_INCLUDE_DIRS})
target_link_libraries(gpipe_emulator PUBLIC gpipe_formats)
