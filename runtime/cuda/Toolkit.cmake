# Finds the CUDA toolkit, cuDNN and NCCL. Sets GPIPE_HAS_CUDA and, with them, GPIPE_NVCC_COMMAND,
# GPIPE_CUDA_INCLUDE_DIRS and GPIPE_CUDA_LIBRARIES.

option(GPIPE_ENABLE_CUDA "Build the CUDA targets if a toolkit is found" ON)
set(GPIPE_HAS_CUDA OFF CACHE INTERNAL "")
if(NOT GPIPE_ENABLE_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.4 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cublasLt)
  return()
endif()

set(hints ${CUDAToolkit_ROOT} "${CUDAToolkit_BIN_DIR}/..")
find_path(GPIPE_CUDNN_INCLUDE_DIR cudnn.h HINTS ${hints} PATH_SUFFIXES include)
find_path(GPIPE_NCCL_INCLUDE_DIR nccl.h HINTS ${hints} PATH_SUFFIXES include)
find_library(GPIPE_CUDNN_LIBRARY cudnn HINTS ${hints} PATH_SUFFIXES lib lib64)
find_library(GPIPE_NCCL_LIBRARY nccl HINTS ${hints} PATH_SUFFIXES lib lib64)
if(NOT (GPIPE_CUDNN_INCLUDE_DIR AND GPIPE_NCCL_INCLUDE_DIR AND GPIPE_CUDNN_LIBRARY AND GPIPE_NCCL_LIBRARY))
  return()
endif()

set(GPIPE_HAS_CUDA ON CACHE INTERNAL "")
set(GPIPE_CUDA_INCLUDE_DIRS
  ${CUDAToolkit_INCLUDE_DIRS} "${GPIPE_CUDNN_INCLUDE_DIR}" "${GPIPE_NCCL_INCLUDE_DIR}" CACHE INTERNAL "")
# Not libcuda: a program that links the driver cannot even start on a host without one.
set(GPIPE_CUDA_LIBRARIES
  "${CUDA_cudart_LIBRARY}" "${CUDA_cublasLt_LIBRARY}" "${GPIPE_CUDNN_LIBRARY}" "${GPIPE_NCCL_LIBRARY}"
  CACHE INTERNAL "")
# nvcc only compiles; the compiler that built the runtime links. The driver compiles the PTX for
# GPUs other than these two generations.
set(GPIPE_NVCC_COMMAND
  "${CUDAToolkit_NVCC_EXECUTABLE}" -ccbin "${CMAKE_CXX_COMPILER}" -std=c++20 -O3 -Xcompiler -fPIC
  --threads 0 -gencode arch=compute_75,code=compute_75 -gencode arch=compute_80,code=sm_80
  -gencode arch=compute_90,code=sm_90 CACHE INTERNAL "")
