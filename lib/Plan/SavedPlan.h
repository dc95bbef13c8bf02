// The decisions in a plan's JSON, as `--from-plan` takes them back.

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace gpipe {

/// Whatever the file leaves out is zero or empty.
struct SavedPlan {
  struct Stage {
    struct Chunk {
      int number = 0;
      /// Only those that the stage lists too. A stage's one chunk has them all; among several, a
      /// node that the user moved here is in none.
      std::vector<std::string> nodes;
    };

    std::string device;
    int64_t memoryBytes = 0;
    /// These decide a node's rank. No node is in two stages.
    std::vector<std::string> nodes;
    std::vector<Chunk> chunks;
  };

  std::string schedule, recompute;
  /// The CSV of a schedule that came from a file.
  std::string actions;
  int64_t batch = 0, microBatchSize = 0;
  std::vector<Stage> stages;
  /// The attributes of `pipe.program`, as they were before any edit of the nodes.
  std::vector<int> kernelChunks;
  std::vector<int64_t> recomputed;
  int replicas = 1;
  std::optional<bool> replicasAdjacent;
  bool shardsOptimizer = false;
  std::string reducePrecision;
  int tensorParallel = 1, contextParallel = 1, expertParallel = 1;
  bool shardsWeights = false, splitsVocabulary = false;
};

/// Throws an `Error` that names the file and the place in it.
SavedPlan readPlan(const std::filesystem::path &path);

} // namespace gpipe
