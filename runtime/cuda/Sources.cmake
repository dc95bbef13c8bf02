target_sources(gpipe_runtime_cuda PRIVATE
  cuda/CudaDevice.cpp cuda/CudaPlatform.cpp cuda/HostRelay.cpp cuda/Nccl.cpp
  cuda/NcclCommunicator.cpp cuda/Transfers.cpp cuda/Watchdog.cpp)
target_sources(gpipe_runtime_cuda_kernels PRIVATE cuda/Annotations.cpp)
gpipe_cuda_kernels(cuda/StepKernels.cu)
