# Attention, through cuDNN or kernels of our own.
target_sources(gpipe_runtime_cuda PRIVATE
  cuda/attention/Attention.cpp cuda/attention/Call.cpp cuda/attention/Frontend.cpp
  cuda/attention/Fused.cpp cuda/attention/Plans.cpp cuda/attention/StagedPass.cpp)
gpipe_cuda_kernels(cuda/attention/Bias.cu cuda/attention/Cached.cu cuda/attention/ScalarTiles.cu
  cuda/attention/Staging.cu cuda/attention/TensorTiles.cu cuda/attention/Tiled.cu)
block()
  # Its instructions exist only in this variant of the architecture.
  set(GPIPE_NVCC_GENCODES -gencode=arch=compute_90a,code=sm_90a)
  gpipe_cuda_kernels(cuda/attention/Hopper.cu)
endblock()

find_path(GPIPE_NVRTC_INCLUDE_DIR nvrtc.h PATHS ${GPIPE_CUDA_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(GPIPE_CUDNN_FRONTEND_INCLUDE_DIR AND GPIPE_NVRTC_INCLUDE_DIR)
  target_compile_definitions(gpipe_runtime_cuda INTERFACE GPIPE_HAS_CUDNN_FRONTEND)
  # Optimising the frontend would take long and gain nothing: it only makes plans.
  set_source_files_properties(cuda/attention/Frontend.cpp PROPERTIES
    COMPILE_DEFINITIONS GPIPE_HAS_CUDNN_FRONTEND
    COMPILE_OPTIONS "-O0;-isystem;${GPIPE_CUDNN_FRONTEND_INCLUDE_DIR}")
else()
  message(NOTICE "Without cudnn_frontend.h and nvrtc.h, attention on a GPU will use slower kernels.")
endif()
