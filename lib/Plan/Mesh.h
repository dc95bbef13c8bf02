// A way to divide a set of devices.

#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>

namespace gpipe {

struct Mesh {
  /// What the replicas divide among them, in the order of what it takes.
  enum class Sharding : uint8_t { None, Optimizer, Weights };

  auto operator<=>(const Mesh &) const = default;

  /// The ranks that would have the same weights.
  int copies() const { return replicas * context; }

  /// All that changes the ops.
  std::array<int, 3> splits() const { return {tensor, context, expert}; }

  int stages = 1, replicas = 1, tensor = 1, context = 1, expert = 1;
  Sharding sharding = Sharding::None;
  bool splitsVocabulary = false;
};

/// What is known of a mesh's step.
struct MeshOutcome {
  enum Basis : uint8_t { Planned, LowerBound, Forecast };

  Mesh mesh;
  /// Nothing if it does not fit.
  std::optional<double> stepUs;
  Basis basis = Planned;
};

} // namespace gpipe
