// Stands in for the CUDA runtime library.

#include "emulator/Grid.h"
#include "emulator/Machine.h"

#include <memory>

using namespace gpipe::emulator;

// NOLINTNEXTLINE(readability-identifier-naming): CUDA's headers name this type.
struct CUevent_st {
  /// Whether the latest record has been reached. A wait binds to the record of its own time.
  std::shared_ptr<bool> reached;
};

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "an emulated error";
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = gpuCount();
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= gpuCount())
    return cudaErrorInvalidDevice;
  currentDevice() = device;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
  *devPtr = allocate(size, currentDevice());
  return *devPtr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned) {
  *pHost = allocate(size, kPinned);
  return *pHost ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void *devPtr) {
  release(devPtr);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *ptr) { return cudaFree(ptr); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int) {
  if (flags != cudaStreamNonBlocking)
    violation("a stream is created that waits for the default stream");
  *pStream = currentGpu().streams.emplace_back(new CUstream_st{currentDevice()});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  std::erase(currentGpu().streams, stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return currentGpu().drain(stream) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->reached = std::make_shared<bool>(false);
  enqueue(stream, [reached = event->reached] { *reached = true; });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (!event->reached)
    violation("a stream waits for an event that was never recorded, which holds nothing back");
  enqueueWaiting(stream, [reached = event->reached] { return *reached; });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  bool uploads = kind == cudaMemcpyHostToDevice;
  checkOnDevice(uploads ? dst : src, count, "a copy");
  if (count > 0 && !isPinned(uploads ? src : dst) && currentGpu().isBusy())
    violation("pageable memory is copied while the GPU is busy, which can block the host");
  enqueue(stream, [=] { std::memcpy(dst, src, count); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
  checkOnDevice(devPtr, count, "a memset");
  enqueue(stream, [=] { std::memset(devPtr, value, count); });
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *func, dim3 grid, dim3 block, void **args, size_t sharedMem,
                             cudaStream_t stream) {
  uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (threads < 1 || threads > 1024 || block.z > 64)
    violation("a block has ", threads, " threads");
  if (grid.x < 1 || grid.y < 1 || grid.z < 1 || grid.x > INT32_MAX || grid.y > 65535 ||
      grid.z > 65535)
    violation("a grid is ", grid.x, " by ", grid.y, " by ", grid.z, " blocks");
  if (sharedMem != 0)
    violation("dynamic shared memory is not emulated");
  BoundKernel kernel = bindKernel(func, args);
  for (const void *pointer : kernel.pointers)
    if (!isPinned(pointer))
      checkOnDevice(pointer, 1, "a kernel's argument");
  enqueue(stream, [=] { runGrid(kernel, grid, block); });
  return cudaSuccess;
}
