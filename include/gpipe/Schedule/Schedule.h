// Orders of work for the ranks of a pipeline, and the times that they lead to.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace gpipe {

/// Numbered like `pipe::StageKind`.
enum class RunKind : uint8_t { Forward, Backward, Update };

struct StageRun {
  RunKind kind;
  /// An update has the number of the last micro-batch.
  int microBatch;
};

/// What each rank runs, in order.
using RankOrders = std::vector<std::vector<StageRun>>;

/// Returns nothing unless `name` is "gpipe" or "1f1b".
std::optional<RankOrders> buildSchedule(std::string_view name, int ranks, int microBatches);

struct PipelineTimes {
  /// A run needs the same micro-batch's run of another rank, and `latency` more for the transfer.
  struct Dependency {
    int fromRank;
    RunKind fromKind;
    int toRank;
    RunKind toKind;
    double latency;
  };

  /// By rank and kind.
  std::vector<std::array<double, 3>> durations;
  std::vector<Dependency> dependencies;
};

/// When each run of each rank ends, if every run starts as early as it can. Returns nothing if the
/// orders deadlock.
std::optional<std::vector<std::vector<double>>> simulate(const RankOrders &orders,
                                                         const PipelineTimes &times);

} // namespace gpipe
