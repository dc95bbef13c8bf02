#include "CostGraph/ProfiledGraph.h"
#include "Solver/Checker.h"
#include "Solver/Hypergraph.h"
#include "Support/Format.h"
#include "formats/Overwriting.h"

#include <algorithm>
#include <cmath>

namespace gpipe {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

PartitionProblem problemOf(const ProfiledGraph &graph, int64_t stages, int64_t memory) {
  PartitionProblem problem{.graph = graph.costs, .memory = std::vector(stages, memory)};
  for (int rank = 0; rank < stages; ++rank)
    problem.chunks.push_back({.rank = rank, .timePerByte = 1});
  return problem;
}

/// The partition that needs the least memory, which is its bottleneck.
Partition pack(const ProfiledGraph &graph, int64_t stages) {
  PartitionProblem problem = problemOf(graph, stages, kUnlimited);
  problem.effort = 0.2;
  for (CostGraph::Node &node : problem.graph.nodes)
    node.time = {static_cast<double>(node.bytes)};
  for (CostGraph::Tensor &tensor : problem.graph.tensors)
    tensor.bytes = 0;
  return solvePartition(problem).value();
}

std::string describeShortfall(int64_t needed, int64_t memory) {
  return concat(formatSize(needed), ", but a stage has ", formatSize(memory), ", so ",
                formatSize(needed - memory), " is missing");
}

/// Throws if the nodes of one of these groups cannot fit on a stage of their own.
void checkGroups(const ProfiledGraph &graph, const std::vector<int> &leaderOf, int64_t memory) {
  const std::vector<CostGraph::Node> &nodes = graph.costs.nodes;
  std::vector<int64_t> bytes(nodes.size());
  for (size_t node = 0; node < nodes.size(); ++node)
    bytes[leaderOf[node]] += nodes[node].bytes;
  auto leader = static_cast<int>(std::ranges::max_element(bytes) - bytes.begin());
  if (bytes[leader] <= memory)
    return;
  int largest = leader, others = -1;
  for (int node = 0; node < std::ssize(nodes); ++node)
    if (leaderOf[node] == leader) {
      ++others;
      largest = nodes[node].bytes > nodes[largest].bytes ? node : largest;
    }
  throw Error(graph.describe(largest), " cannot fit on any stage: ",
              others == 0 ? "alone"
                          : concat("with the ", formatCount(others, "node", "nodes"),
                                   " that colour classes tie to it"),
              ", it needs ", describeShortfall(bytes[leader], memory), "; raise --memory");
}

/// `stages` are known to be too few, and `enough` to be enough.
int64_t fewestStages(const ProfiledGraph &graph, int64_t stages, int64_t enough, int64_t memory) {
  while (stages + 1 < enough) {
    int64_t middle = std::min(2 * stages, (stages + enough) / 2);
    (pack(graph, middle).bottleneck <= static_cast<double>(memory) ? enough : stages) = middle;
  }
  return enough;
}

/// For when the search by time finds nothing that fits.
Partition packOrExplain(const ProfiledGraph &graph, int64_t stages, int64_t groups,
                        int64_t memory) {
  Partition packed = pack(graph, stages);
  if (int64_t needed = std::llround(packed.bottleneck); needed > memory)
    throw Error("the graph does not fit on ", formatCount(stages, "stage", "stages"),
                ": at best the fullest needs ", describeShortfall(needed, memory),
                "; it fits with --stages ", fewestStages(graph, stages, groups, memory),
                " or --memory ", needed);
  double bound = solvePartition(problemOf(graph, stages, kUnlimited)).value().lowerBound;
  return {.chunkOf = packed.chunkOf, .lowerBound = bound};
}

} // namespace

ProfiledPlan partitionProfiledGraph(const ProfiledGraph &graph, int64_t stages, int64_t memory) {
  std::vector<int> leaderOf = solver::findInseparable(graph.costs);
  checkGroups(graph, leaderOf, memory);
  int64_t groups = 0;
  for (int node = 0; node < std::ssize(leaderOf); ++node)
    groups += leaderOf[node] == node;
  stages = std::min(stages, groups);

  PartitionProblem problem = problemOf(graph, stages, memory);
  std::optional<Partition> partition = solvePartition(problem);
  if (!partition)
    partition = packOrExplain(graph, stages, groups, memory);
  PartitionCheck check = checkPartition(problem, partition->chunkOf);
  if (!check.violation.empty())
    throw Error("the partitioner has a fault: ", check.violation);

  ProfiledPlan plan{{},
                    check.bottleneck,
                    partition->isExact ? check.bottleneck : partition->lowerBound,
                    partition->isExact};
  for (const PartitionCheck::Rank &rank : check.ranks)
    plan.stages.push_back({.transfers = rank.transferTime, .bytes = std::llround(rank.bytes)});
  for (int node = 0; node < std::ssize(graph.labels); ++node) {
    ProfiledPlan::Stage &stage = plan.stages[partition->chunkOf[node]];
    stage.nodes.push_back(node);
    (graph.labels[node].isBackward ? stage.backward : stage.forward) +=
        graph.costs.nodes[node].time.front();
  }
  std::erase_if(plan.stages, [](const ProfiledPlan::Stage &stage) { return stage.nodes.empty(); });
  return plan;
}

void planCostGraph(const CostGraphOptions &options, std::ostream &out) {
  refuseToOverwrite({options.file}, {options.plan});
  std::string name = options.file.string();
  ProfiledGraph graph = readProfiledGraph(mapFile(options.file).text(), name);
  if (options.stages == 0 && !graph.stages)
    throw Error(quote(name), " has no \"maxFPGAs\"; add it, or give --stages");
  if (options.memoryBytes == 0 && !graph.memory)
    throw Error(quote(name), " has no \"maxSizePerFPGA\"; add it, or give --memory");
  ProfiledPlan plan =
      partitionProfiledGraph(graph, options.stages > 0 ? options.stages : *graph.stages,
                             options.memoryBytes > 0 ? options.memoryBytes : *graph.memory);
  std::optional<OutputFile> file;
  if (!options.plan.empty())
    file.emplace(options.plan).append(formatProfiledPlanAsJson(graph, plan));
  flushOutput(out << formatProfiledPlan(graph, plan));
  if (file)
    file->commit();
}

} // namespace gpipe
