// Stands in for the CUDA runtime's calls about devices and errors. Each GPU looks like an H100.

#include "emulator/Grid.h"
#include "emulator/Memory.h"
#include "emulator/Settings.h"
#include "emulator/Streams.h"

#include <array>
#include <bit>
#include <unistd.h>

using namespace gpipe::emulator;

static bool exists(int device) { return device >= 0 && device < gpuCount(); }

static size_t mostSharedBytes(int capability) {
  if (capability / 10 >= 9 && capability / 10 <= 11)
    return kMostSharedBytes;
  size_t kibibytes = capability < 80 ? 64 : capability == 80 || capability == 87 ? 163 : 99;
  return kibibytes << 10U;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
  case cudaSuccess:
    return "no error";
  case cudaErrorInvalidValue:
    return "invalid argument";
  case cudaErrorMemoryAllocation:
    return "out of memory";
  case cudaErrorInvalidDevice:
    return "invalid device ordinal";
  case cudaErrorNotReady:
    return "device not ready";
  case cudaErrorIllegalAddress:
    return "an illegal memory access was encountered";
  case cudaErrorLaunchOutOfResources:
    return "too many resources requested for launch";
  case kFaultStatus:
    return currentHost()->lastFault.c_str();
  default:
    return "an emulated error";
  }
}

cudaError_t cudaGetLastError() {
  Lock lock = lockMachine();
  return deviceStatus();
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = gpuCount();
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device))
    return cudaErrorInvalidDevice;
  currentDevice() = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  *device = currentDevice();
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice) {
  *canAccessPeer = device != peerDevice;
  return exists(device) && exists(peerDevice) ? cudaSuccess : cudaErrorInvalidDevice;
}

/// Copies between GPUs work either way, and no kernel may touch another GPU's memory.
cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned) {
  return exists(peerDevice) && peerDevice != currentDevice() ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -5;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device) {
  if (!exists(device))
    return cudaErrorInvalidDevice;
  *prop = {};
  std::string_view("Emulated GPU").copy(prop->name, sizeof(prop->name) - 1);
  // Each host has its own GPUs.
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::array<size_t, 2> uuid{std::hash<std::string_view>()(host.data()),
                             static_cast<size_t>(device)};
  prop->uuid = std::bit_cast<cudaUUID_t>(uuid);
  prop->major = computeCapability() / 10;
  prop->minor = computeCapability() % 10;
  prop->totalGlobalMem = deviceBytes();
  prop->l2CacheSize = 50 << 20;
  prop->multiProcessorCount = 132;
  prop->warpSize = warpSize;
  prop->maxThreadsPerBlock = kMostThreads;
  prop->maxThreadsPerMultiProcessor = 2 * kMostThreads;
  prop->sharedMemPerBlock = kPlainSharedBytes;
  prop->sharedMemPerBlockOptin = mostSharedBytes(computeCapability());
  prop->canMapHostMemory = prop->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attr, int device) {
  cudaDeviceProp gpu{};
  if (cudaError_t status = cudaGetDeviceProperties(&gpu, device))
    return status;
  for (auto [attribute, answer] : std::initializer_list<std::pair<cudaDeviceAttr, int>>{
           {cudaDevAttrComputeCapabilityMajor, gpu.major},
           {cudaDevAttrComputeCapabilityMinor, gpu.minor},
           {cudaDevAttrL2CacheSize, gpu.l2CacheSize},
           {cudaDevAttrMultiProcessorCount, gpu.multiProcessorCount},
           {cudaDevAttrWarpSize, gpu.warpSize},
           {cudaDevAttrMaxThreadsPerBlock, gpu.maxThreadsPerBlock},
           {cudaDevAttrMaxThreadsPerMultiProcessor, gpu.maxThreadsPerMultiProcessor},
           {cudaDevAttrMaxSharedMemoryPerBlock, gpu.sharedMemPerBlock},
           {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.sharedMemPerBlockOptin},
           {cudaDevAttrCanMapHostMemory, gpu.canMapHostMemory},
           {cudaDevAttrUnifiedAddressing, gpu.unifiedAddressing}})
    if (attribute == attr) {
      *value = answer;
      return cudaSuccess;
    }
  violation("device attribute ", attr, " is not emulated");
}
