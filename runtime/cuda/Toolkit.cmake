# Finds the CUDA toolkit, cuDNN and NCCL. Sets GPIPE_HAS_CUDA and, with them, GPIPE_NVCC_COMMAND,
# GPIPE_CUDA_INCLUDE_DIRS and GPIPE_CUDA_LIBRARIES.

option(GPIPE_ENABLE_CUDA "Build the CUDA targets if a toolkit is found" ON)
set(GPIPE_HAS_CUDA OFF CACHE INTERNAL "")
if(NOT GPIPE_ENABLE_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.4 QUIET)
if(NOT CUDAToolkit_FOUND)
  return()
endif()

include("${CMAKE_CURRENT_LIST_DIR}/FindLibrary.cmake")
gpipe_find_nvidia_library(CUBLAS cublasLt.h cublasLt ${CUDAToolkit_VERSION_MAJOR})
gpipe_find_nvidia_library(CUDNN cudnn.h cudnn 9)
gpipe_find_nvidia_library(NCCL nccl.h nccl 2)
if(NOT (GPIPE_CUBLAS_FOUND AND GPIPE_CUDNN_FOUND AND GPIPE_NCCL_FOUND))
  return()
endif()

set(GPIPE_HAS_CUDA ON CACHE INTERNAL "")
set(GPIPE_CUDA_INCLUDE_DIRS ${gpipe_nvidia_include_dirs} CACHE INTERNAL "")
# Not libcuda: a program that links the driver cannot even start on a host without one.
set(GPIPE_CUDA_LIBRARIES ${gpipe_nvidia_libraries} CACHE INTERNAL "")
# nvcc only compiles; the compiler that built the runtime links. Nvcc.cmake adds the architectures.
set(GPIPE_NVCC_COMMAND
  "${CUDAToolkit_NVCC_EXECUTABLE}" -ccbin "${CMAKE_CXX_COMPILER}" -std=c++20 -O3 -Xcompiler -fPIC
  --threads 0 CACHE INTERNAL "")

# Optional: without these headers, attention uses the runtime's own kernels.
find_path(GPIPE_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${GPIPE_CUDA_INCLUDE_DIRS}
  DOC "The folder of cudnn_frontend.h, version 1.23")
