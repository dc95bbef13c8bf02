#include "Cost/Devices/Gpus.h"

#include "Cost/Devices/Catalogue.h"

#include <dlfcn.h>

namespace gpipe {
namespace {

/// Values of CUdevice_attribute. gpipe builds without `cuda.h`.
enum Attribute : uint8_t {
  Sms = 16,
  MemoryClockKhz = 36,
  MemoryBusBits = 37,
  L2Bytes = 38,
  MajorVersion = 75,
  MinorVersion = 76
};

class Driver {
public:
  /// Whether the driver has the function, and it succeeds.
  template <typename... Arguments>
  bool call(const char *name, Arguments... arguments) const {
    auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
    return function && function(arguments...) == 0;
  }

  std::vector<int> devices() const {
    int count = 0;
    if (!library || !call("cuInit", 0U) || !call("cuDeviceGetCount", &count))
      return {};
    std::vector<int> handles(count);
    for (int gpu = 0; gpu < count; ++gpu)
      call("cuDeviceGet", &handles[gpu], gpu);
    return handles;
  }

  /// 0 if the driver does not say.
  int get(Attribute attribute, int device) const {
    int value = 0;
    return call("cuDeviceGetAttribute", &value, int{attribute}, device) ? value : 0;
  }

  int capability(int device) const {
    return get(MajorVersion, device) * 10 + get(MinorVersion, device);
  }

private:
  void *library = dlopen("libcuda.so.1", RTLD_LAZY);
};

/// Scales the rates of a catalogued GPU of the same generation by the count of SMs.
GpuSheet estimateSheet(const Driver &driver, int device) {
  GpuSheet sheet = nearestGpu(driver.capability(device)).gpu;
  sheet.like.clear();
  sheet.watts = 0;
  if (int sms = driver.get(Sms, device)) {
    for (double *rate : {&sheet.f32Tflops, &sheet.tf32Tflops, &sheet.bf16Tflops, &sheet.f16Tflops})
      *rate *= static_cast<double>(sms) / sheet.sms;
    sheet.sms = sms;
  }
  // Memory moves data on both edges of its clock.
  if (double rate = 2e-6 * driver.get(MemoryClockKhz, device) * driver.get(MemoryBusBits, device))
    sheet.memoryGbPerS = rate / 8;
  sheet.l2Mib = driver.get(L2Bytes, device) / double{1 << 20};
  return sheet;
}

Device describe(const Driver &driver, int handle) {
  std::array<char, 256> name{};
  if (!driver.call("cuDeviceGetName", name.data(), static_cast<int>(name.size() - 1), handle))
    return nearestGpu(driver.capability(handle));
  std::optional<Device> device = findGpu(name.data());
  if (!device) {
    device = nearestGpu(driver.capability(handle));
    device->name = name.data();
    device->gpu = estimateSheet(driver, handle);
  }
  if (size_t bytes = 0; driver.call("cuDeviceTotalMem_v2", &bytes, handle))
    device->memoryBytes = usableBytes(static_cast<int64_t>(bytes));
  return *device;
}

} // namespace

std::vector<int> listGpus() {
  Driver driver;
  std::vector<int> gpus = driver.devices();
  for (int &gpu : gpus)
    gpu = driver.capability(gpu);
  return gpus;
}

std::vector<Device> describeGpus() {
  Driver driver;
  std::vector<Device> gpus;
  for (int handle : driver.devices())
    gpus.push_back(describe(driver, handle));
  return gpus;
}

} // namespace gpipe
