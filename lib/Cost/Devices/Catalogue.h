// The GPUs and links that gpipe knows by name, from `catalogue.json`.

#pragma once

#include "Cost/Devices/Cluster.h"

namespace gpipe {

/// Bounds the memory and time that a mistyped count can take.
inline constexpr int kMostDevices = 65536;

/// A device, and how hosts that have it are usually built.
struct Board {
  Device device;
  /// To its own kind, to other kinds in its host, and to other hosts.
  Fabric fabric, bus, network;
  int perHost = 8;
};

/// These ignore letter case and punctuation.
std::optional<Board> findBoard(std::string_view name);
std::optional<Fabric> findFabric(std::string_view name);

/// A GPU that is not in the catalogue, or a CPU, in an ordinary host.
Board boardFor(Device device);

/// A GPU of the generation that is nearest to `capability`.
const Device &nearestGpu(int capability);

/// What the driver's tables, the context, the libraries' code and NCCL's buffers leave of a GPU.
int64_t usableBytes(int64_t installed);

/// Sentences that list the nearest names that there are.
std::string unknownDevice(std::string_view name);
std::string unknownFabric(std::string_view name);

inline Fabric slower(const Fabric &a, const Fabric &b) {
  return b.link.bytesPerUs < a.link.bytesPerUs ? b : a;
}

} // namespace gpipe
