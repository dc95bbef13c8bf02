# The runtime that compiled programs link. It builds alone, on hosts without MLIR or ONNX.

if(NOT PROJECT_NAME)
  cmake_minimum_required(VERSION 3.25)
  project(gpipe_runtime LANGUAGES C CXX)
  include(../cmake/Options.cmake)
endif()

# An emitted project brings the headers of the first two, and takes its host's own zlib.
if(NOT TARGET CLI11::CLI11)
  find_package(CLI11 2.4 REQUIRED)
  find_package(nlohmann_json 3.11 REQUIRED)
  find_package(zlib-ng REQUIRED CONFIG)
  set(zlib zlib-ng::zlib)
endif()
find_package(Threads REQUIRED)

add_library(gpipe_formats STATIC
  formats/Adapters.cpp formats/Array.cpp formats/Checkpoint.cpp formats/CheckpointWriter.cpp
  formats/Checksum.cpp formats/Cleanup.cpp formats/ControlGroups.cpp formats/Error.cpp
  formats/Files.cpp formats/FortranOrder.cpp formats/Manifest.cpp formats/Mapping.cpp formats/Npy.cpp
  formats/Safetensors.cpp formats/Scratch.cpp formats/Shards.cpp formats/Unpadded.cpp
  formats/Zip.cpp)
target_include_directories(gpipe_formats PUBLIC . include)
target_link_libraries(gpipe_formats PRIVATE nlohmann_json::nlohmann_json Threads::Threads ${zlib})

add_subdirectory(mpi)
add_subdirectory(comm)
add_subdirectory(core)
add_subdirectory(data)
add_subdirectory(checkpoints)
add_subdirectory(generation)
add_subdirectory(commands)
add_subdirectory(cpu)
add_subdirectory(library)
foreach(target gpipe_formats gpipe_comm gpipe_runtime_core gpipe_runtime_library gpipe_runtime_cpu)
  if(TARGET ${target})
    gpipe_unify(${target})
  endif()
endforeach()

include(cuda/Toolkit.cmake)
if(NOT GPIPE_HAS_CUDA)
  if(GPIPE_ENABLE_CUDA)
    message(NOTICE "No CUDA toolkit with cuDNN and NCCL was found, so the CUDA targets are left out.")
  endif()
  return()
endif()
include(cuda/Nvcc.cmake)

# Both CUDA targets link the objects of gpipe_runtime_cuda. On a GPU they go with
# gpipe_runtime_cuda_kernels and NVIDIA's libraries, and otherwise with gpipe_emulator.
foreach(target gpipe_runtime_cuda gpipe_runtime_cuda_kernels gpipe_emulator)
  add_library(${target} STATIC)
  target_include_directories(${target} SYSTEM PUBLIC ${GPIPE_CUDA_INCLUDE_DIRS})
  target_link_libraries(${target} PUBLIC gpipe_comm)
endforeach()
include(emulator/Sources.cmake)

# gpipe_cuda_kernels(FILE.cu...) builds each file with nvcc, and again for the emulator.
function(gpipe_cuda_kernels)
  foreach(source IN LISTS ARGN)
    gpipe_nvcc(gpipe_runtime_cuda_kernels ${source})
    target_sources(gpipe_emulator PRIVATE ${source})
    set_source_files_properties(${source} PROPERTIES
      LANGUAGE CXX COMPILE_OPTIONS "${GPIPE_EMULATED_KERNEL_OPTIONS}")
  endforeach()
endfunction()

foreach(part cuda cuda/attention cuda/routines)
  include(${part}/Sources.cmake)
endforeach()
gpipe_unify(gpipe_runtime_cuda)
gpipe_unify(gpipe_emulator)
# Clang refuses `target_clones` on a function that the same unit has called already.
set_source_files_properties(emulator/libraries/Numerics.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# GCC takes a joined source for a header, and the stand-ins define the vendors' opaque types.
target_compile_options(gpipe_emulator PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
