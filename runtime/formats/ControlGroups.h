// The limits that a container or a batch system sets.

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace gpipe {

/// What control groups leave to this process.
struct ControlGroupLimits {
  std::optional<int> cores;
  std::optional<int64_t> memoryBytes;
};

/// Reads `proc` and `sys` under `root`, with control groups of either version.
ControlGroupLimits readControlGroupLimits(const std::filesystem::path &root = "/");

} // namespace gpipe
