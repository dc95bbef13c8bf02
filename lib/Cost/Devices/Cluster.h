// Devices, and the links between them. Times are in microseconds.

#pragma once

#include "Cost/Cpu/CpuModel.h"

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gpipe {

/// What a GPU's data sheet says. Rates are dense peaks, with sums in float32.
struct GpuSheet {
  /// The catalogue's GPU whose fitted coefficients apply, if any.
  std::string like;
  /// As in 90 for sm_90.
  int capability = 0;
  int sms = 0;
  /// 0 for an arithmetic that the GPU lacks.
  double f32Tflops = 0, tf32Tflops = 0, bf16Tflops = 0, f16Tflops = 0;
  double memoryGbPerS = 0, l2Mib = 0;
  /// The board's power limit; 0 if unknown.
  double watts = 0;

  bool operator==(const GpuSheet &) const = default;
};

/// The names of `Workload`'s alternatives in files, in their order.
inline constexpr std::array<std::string_view, 6> kWorkloadFamilies = {
    "matmul", "convolution", "attention", "kernel", "pool", "lookup"};

struct Device {
  std::string name;
  bool isCpu = false;
  /// What a program can use.
  int64_t memoryBytes = 0;
  /// 0 if unknown.
  double pricePerHour = 0;
  GpuSheet gpu;
  CpuModel cpu;
  /// Measured time over the model's, for each of `kWorkloadFamilies`.
  std::array<double, kWorkloadFamilies.size()> scale{1, 1, 1, 1, 1, 1};

  bool operator==(const Device &) const = default;
};

/// From one device to another.
struct Link {
  double latencyUs = 0, bytesPerUs = 0;

  double transferUs(double bytes) const { return bytes == 0 ? 0 : latencyUs + bytes / bytesPerUs; }
  bool operator==(const Link &) const = default;
};

enum class Collective : uint8_t { AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast };

/// How long one collective was measured to take.
struct CollectiveTime {
  Collective collective;
  int ranks;
  double bytes, us;
};

/// What joins a set of devices.
struct Fabric {
  /// Its name in the catalogue; empty for one that is only known by its link.
  std::string name;
  Link link;
  /// In the order of their bytes. A collective that has none is taken to be a ring.
  std::vector<CollectiveTime> measured;
  /// For a network: whether each device has a card of its own, or else each host.
  bool hasCardPerDevice = false;
  /// For a switch that adds up what it is sent, as NVLink SHARP does: its rate from each device.
  double switchBytesPerUs = 0;
};

/// Equal devices in one host.
struct DeviceGroup {
  Device device;
  int count = 1;
  Fabric fabric;
};

struct Host {
  std::vector<DeviceGroup> groups;
  /// Between its groups.
  Fabric fabric;
};

/// Devices are numbered host by host, and within a host group by group.
class Cluster {
public:
  Cluster() = default;
  Cluster(std::string name, std::vector<Host> hosts, Fabric network);

  int size() const { return static_cast<int>(places.size()); }
  const Device &device(int number) const { return groupOf(number).device; }
  int hostOf(int number) const { return places.at(number).host; }
  /// From a device to itself, a copy within its memory.
  Link link(int from, int to) const;
  /// `bytes` is the whole tensor: the result of an all-gather, or the input of a reduce-scatter.
  double collectiveUs(Collective collective, double bytes, std::span<const int> devices) const;

  const std::vector<Host> &hosts() const { return hostList; }
  const Fabric &network() const { return networkFabric; }

  std::string name;

private:
  struct Place {
    int host, group;
  };

  const DeviceGroup &groupOf(int number) const;
  const Fabric &fabricBetween(int from, int to) const;

  std::vector<Host> hostList;
  Fabric networkFabric;
  std::vector<Place> places;
};

/// Reads "4xH100-SXM", "2xA100,2xL4", "8xH100@2.5", "H100", "2xcpu" or the name of a JSON file.
/// Throws UsageError for a bad spec, and Error for a bad file.
Cluster parseDevices(const std::string &spec);

/// The text of a device file that `parseDevices` reads as `cluster`.
std::string formatDeviceFile(const Cluster &cluster);

/// Reads what a program's `links --output` wrote.
Fabric readLinkFile(const std::string &path);

/// Exactly `ranks` devices of this host. Where it has fewer GPUs they repeat, and where it has none
/// they are nominal.
Cluster hostCluster(bool gpus, int ranks);

/// The catalogue's GPU with this name or short form, or with this name in NVIDIA's driver.
std::optional<Device> findGpu(std::string_view name);

} // namespace gpipe
