// Partitions a graph that was profiled elsewhere, as `gpipe-plan --cost-graph` does.

#pragma once

#include "Solver/Solver.h"

#include <filesystem>
#include <string>

namespace gpipe {

/// A file in the format of Tarnawski et al. (2020). Its times keep their unit.
struct ProfiledGraph {
  struct Label {
    int64_t id;
    std::string name;
    bool isBackward;
  };

  /// As in `node 7 ("fc1")`.
  std::string describe(int node) const;

  /// A tensor's `bytes` is the time that it takes to send.
  CostGraph costs;
  /// By node.
  std::vector<Label> labels;
  /// The most stages, and the bytes that each has.
  std::optional<int64_t> stages, memory;
};

/// Throws an `Error` that names the file and the place in it.
ProfiledGraph readProfiledGraph(std::string_view text, const std::string &fileName);

struct ProfiledPlan {
  struct Stage {
    std::vector<int> nodes;
    double forward = 0, backward = 0, transfers = 0;
    int64_t bytes = 0;
  };
  /// Only those with nodes.
  std::vector<Stage> stages;
  double bottleneck, lowerBound;
  bool isExact;
};

/// If the graph does not fit, throws an `Error` that says how much is missing and what would fit.
ProfiledPlan partitionProfiledGraph(const ProfiledGraph &graph, int64_t stages, int64_t memory);

std::string formatProfiledPlan(const ProfiledGraph &graph, const ProfiledPlan &plan);
std::string formatProfiledPlanAsJson(const ProfiledGraph &graph, const ProfiledPlan &plan);

/// What is empty or 0 is left out, or left to the file.
struct CostGraphOptions {
  std::filesystem::path file, plan;
  int stages = 0;
  int64_t memoryBytes = 0;
};

/// Reads, partitions and prints.
void planCostGraph(const CostGraphOptions &options, std::ostream &out);

} // namespace gpipe
