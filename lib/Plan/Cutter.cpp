#include "Plan/Cutter.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

namespace gpipe {
namespace {

using Role = KernelGraph::Buffer::Role;

/// Far beyond any device, and safe to add to.
constexpr int64_t kUnlimited = int64_t{1} << 60U;

void addTo(std::vector<double> &sum, const std::vector<double> &times, double factor = 1) {
  sum.resize(times.size());
  for (size_t kind = 0; kind < times.size(); ++kind)
    sum[kind] += times[kind] * factor;
}

int64_t shareOf(int64_t bytes, double share) {
  return std::llround(static_cast<double>(bytes) * share);
}

/// Gives chunks whose `keyOf` is equal one kind of device, and returns each kind's key.
template <typename KeyOf>
auto renumberKinds(std::vector<Chunk> &chunks, KeyOf keyOf) {
  std::vector<decltype(keyOf(chunks.front()))> keys;
  for (Chunk &chunk : chunks) {
    auto key = keyOf(chunk);
    chunk.deviceKind = static_cast<int>(std::ranges::find(keys, key) - keys.begin());
    if (chunk.deviceKind == std::ssize(keys))
      keys.push_back(key);
  }
  return keys;
}

} // namespace

Cutter::Cutter(const KernelGraph &graph, const Ranks &ranks, int microBatches,
               const PlanConstraints &constraints)
    : graph(graph), ranks(ranks), constraints(constraints), microBatches(microBatches),
      roles(rolesOfUnits(graph)) {
  std::vector<double> noTime(graph.kernels.empty() ? std::ranges::max(ranks.kinds) + 1
                                                   : graph.kernels.front().time.size());
  units.nodes.assign(graph.units, {.time = noTime});
  forwardTimes.assign(graph.units, noTime);
  for (const KernelGraph::Kernel &kernel : graph.kernels) {
    if (kernel.unit < 0)
      continue;
    CostGraph::Node &node = units.nodes[kernel.unit];
    addTo(node.time, kernel.time);
    if (kernel.kind == RunKind::Forward)
      addTo(forwardTimes[kernel.unit], kernel.time);
    int64_t scratch = kernel.workspaceBytes;
    for (int result : kernel.results)
      scratch += graph.buffers[result].role == Role::Value ? graph.buffers[result].bytes : 0;
    node.scratchBytes = std::max(node.scratchBytes, scratch);
  }
  for (int number = 0; number < std::ssize(graph.buffers); ++number)
    if (graph.unitOf(number) >= 0)
      addValue(number);
  addRepeatedWork();
  leaveOutVocabulary();
}

/// Each rank has an equal part of it, wherever the cuts are.
void Cutter::leaveOutVocabulary() {
  std::vector<int> nodeOf(graph.units, -1);
  for (int unit = 0; unit < graph.units; ++unit)
    if (roles[unit].kind == UnitRole::Body) {
      nodeOf[unit] = static_cast<int>(body.size());
      body.push_back(unit);
    }
  if (std::ssize(body) == graph.units)
    return;
  auto renumber = [&](std::vector<int> &some) {
    std::ranges::transform(some, some.begin(), [&](int unit) { return nodeOf[unit]; });
    std::erase(some, -1);
    return !some.empty();
  };
  CostGraph all = std::exchange(units, {});
  std::vector<std::vector<double>> allTimes = std::exchange(forwardTimes, {});
  for (int unit : body) {
    units.nodes.push_back(all.nodes[unit]);
    forwardTimes.push_back(allTimes[unit]);
  }
  for (CostGraph::Tensor &tensor : all.tensors)
    if (nodeOf[tensor.producer] >= 0 && renumber(tensor.consumers))
      units.tensors.emplace_back(tensor).producer = nodeOf[tensor.producer];
  for (CostGraph::Shared &item : all.shared)
    if (renumber(item.users))
      units.shared.push_back(item);
}

std::optional<Partition> Cutter::solve(const PartitionProblem &problem) const {
  std::optional<Partition> partition = solvePartition(problem);
  if (!partition || !graph.splitsVocabulary)
    return partition;
  std::vector<int> ofNodes = std::exchange(partition->chunkOf, {});
  auto next = ofNodes.begin();
  for (UnitRole role : roles)
    partition->chunkOf.push_back(
        role.chunkIn({ranks.size(), static_cast<int>(problem.chunks.size())},
                     role.kind == UnitRole::Body ? *next++ : 0));
  return partition;
}

PartitionCheck Cutter::check(const PartitionProblem &problem,
                             const std::vector<int> &chunkOf) const {
  std::vector<int> ofNodes;
  ofNodes.reserve(body.size());
  for (int unit : body)
    ofNodes.push_back(chunkOf[unit] - (graph.splitsVocabulary ? ranks.size() : 0));
  return checkPartition(problem, ofNodes);
}

void Cutter::addValue(int number) {
  const KernelGraph::Buffer &buffer = graph.buffers[number];
  int producer = graph.unitOf(number);
  if (buffer.role == Role::Accumulator) {
    units.nodes[producer].bytes += buffer.bytes;
    return;
  }
  bool isForward = graph.kernels[buffer.producer].kind == RunKind::Forward;
  std::set<int> later, earlier;
  std::optional<int> keeper;
  for (int reader : buffer.readers) {
    const KernelGraph::Kernel &kernel = graph.kernels[reader];
    if (kernel.unit < 0)
      continue;
    if (kernel.unit != producer)
      (kernel.unit > producer ? later : earlier).insert(kernel.unit);
    if (isForward && kernel.kind == RunKind::Backward)
      keeper = std::min(keeper.value_or(kernel.unit), kernel.unit);
  }
  if (keeper)
    units.nodes[*keeper].heldBytes += buffer.bytes;
  auto bytes = static_cast<double>(buffer.sentBytes);
  if (!later.empty())
    units.tensors.push_back({producer, {later.begin(), later.end()}, bytes, /*orders=*/true});
  if (!earlier.empty())
    units.tensors.push_back({producer, {earlier.begin(), earlier.end()}, bytes, /*orders=*/false});
  // Chunks run their backward passes last to first, so a gradient must never flow forward.
  if (!isForward)
    for (int reader : earlier)
      units.tensors.push_back({reader, {producer}, /*bytes=*/0, /*orders=*/true});
}

/// Weights, their updates, and kernels of constants are on every rank that needs them.
void Cutter::addRepeatedWork() {
  // The units that read each buffer, directly or through kernels of constants.
  std::vector<std::set<int>> users(graph.buffers.size());
  std::map<std::set<int>, CostGraph::Shared> items;
  for (size_t number = graph.kernels.size(); number-- > 0;) {
    const KernelGraph::Kernel &kernel = graph.kernels[number];
    if (kernel.kind == RunKind::Update)
      continue;
    std::set<int> needers;
    if (kernel.unit >= 0) {
      needers = {kernel.unit};
    } else {
      for (int result : kernel.results)
        needers.insert(users[result].begin(), users[result].end());
      addTo(items[needers].time, kernel.time);
    }
    for (int input : kernel.inputs)
      if (graph.unitOf(input) < 0)
        users[input].insert(needers.begin(), needers.end());
  }

  for (const KernelGraph::Kernel &update : graph.kernels) {
    if (!update.writesGlobals)
      continue;
    std::set<int> holders;
    for (int input : update.inputs)
      if (graph.buffers[input].role == Role::Resident)
        holders.insert(users[input].begin(), users[input].end());
    CostGraph::Shared &item = items[holders];
    addTo(item.time, update.time, 1.0 / microBatches);
    int64_t largestAccumulator = 0;
    for (int input : update.inputs)
      if (graph.buffers[input].role == Role::Resident)
        users[input] = holders;
      else if (graph.buffers[input].role == Role::Accumulator)
        largestAccumulator = std::max(largestAccumulator, graph.buffers[input].sentBytes);
    // Its forward and backward readers are one unit unless the weight is shared.
    if (holders.size() > 1)
      item.syncBytes += 2.0 * static_cast<double>(largestAccumulator) / microBatches;
  }

  for (size_t number = 0; number < graph.buffers.size(); ++number)
    if (const KernelGraph::Buffer &buffer = graph.buffers[number]; !users[number].empty())
      items[users[number]].bytes +=
          buffer.role == Role::Resident ? buffer.bytes : buffer.stagedBytes;
  for (auto &[needers, item] : items) {
    if (needers.size() == 1) {
      CostGraph::Node &node = units.nodes[*needers.begin()];
      node.bytes += item.bytes;
      if (!item.time.empty())
        addTo(node.time, item.time);
    } else if (!needers.empty()) {
      item.users.assign(needers.begin(), needers.end());
      units.shared.push_back(std::move(item));
    }
  }
}

PartitionProblem Cutter::unconstrained(const std::vector<int> &all) const {
  std::vector<int> placement = bodyOf({all, false, graph.splitsVocabulary}).placement;
  PartitionProblem problem{.graph = units,
                           .memory = std::vector(ranks.size(), kUnlimited),
                           .fillsEveryChunk = true,
                           .effort = 0.05};
  for (size_t chunk = 0; chunk < placement.size(); ++chunk) {
    int rank = placement[chunk];
    Chunk &added = problem.chunks.emplace_back(Chunk{rank, ranks.kinds[rank]});
    if (chunk + 1 < placement.size() && placement[chunk + 1] != rank) {
      Link link = ranks.link(rank, placement[chunk + 1]);
      added.latency = link.latencyUs;
      added.timePerByte = 1 / link.bytesPerUs;
    }
  }
  return problem;
}

PartitionProblem Cutter::forTime(const std::vector<int> &placement) const {
  PartitionProblem problem = unconstrained(placement);
  for (size_t node = 0; node < body.size() && !constraints.pinnedRanks.empty(); ++node)
    problem.graph.nodes[node].pinnedRank = constraints.pinnedRanks[body[node]];
  for (int unit : constraints.cuts)
    if (auto node = std::ranges::lower_bound(body, unit);
        node != body.begin() && node != body.end())
      problem.graph.cutsBefore.push_back(static_cast<int>(node - body.begin()));
  return problem;
}

PartitionProblem Cutter::forTimeWithin(const std::vector<int> &placement,
                                       const Demands &demands) const {
  PartitionProblem problem = forTime(placement);
  for (size_t chunk = 0; chunk < problem.chunks.size(); ++chunk)
    problem.chunks[chunk].inFlight =
        demands.inFlight[chunk + (graph.splitsVocabulary ? ranks.size() : 0)];

  // A rank that recomputes is a slower kind of device. Rounding keeps the kinds few.
  constexpr double kSteps = 32;
  auto kinds = renumberKinds(problem.chunks, [&](const Chunk &chunk) {
    return std::pair(chunk.deviceKind,
                     std::round(demands.recomputed[chunk.rank] * kSteps) / kSteps);
  });
  for (size_t unit = 0; unit < units.nodes.size(); ++unit) {
    CostGraph::Node &node = problem.graph.nodes[unit];
    node.time.clear();
    for (auto [kind, share] : kinds)
      node.time.push_back(units.nodes[unit].time[kind] + share * forwardTimes[unit][kind]);
    node.bytes += shareOf(node.heldBytes, demands.heldOnce);
    node.heldBytes = shareOf(node.heldBytes, demands.heldEach);
  }
  for (CostGraph::Shared &item : problem.graph.shared)
    if (std::vector<double> times = std::exchange(item.time, {}); !times.empty())
      for (auto [kind, share] : kinds)
        item.time.push_back(times[kind]);
  return problem;
}

PartitionProblem Cutter::forMemory(const std::vector<int> &placement, const Demands &demands,
                                   const std::vector<double> &room) const {
  PartitionProblem problem = forTimeWithin(placement, demands);
  std::ranges::fill(problem.memory, kUnlimited);
  std::vector<double> mostInFlight(ranks.size());
  for (const Chunk &chunk : problem.chunks)
    mostInFlight[chunk.rank] = std::max(mostInFlight[chunk.rank], chunk.inFlight);
  auto kinds = renumberKinds(problem.chunks, [&](const Chunk &chunk) {
    return std::pair(mostInFlight[chunk.rank], room[chunk.rank]);
  });
  for (CostGraph::Node &node : problem.graph.nodes) {
    node.time.clear();
    for (auto [inFlight, cap] : kinds)
      node.time.push_back(
          (static_cast<double>(node.bytes) + static_cast<double>(node.heldBytes) * inFlight) / cap);
  }
  for (CostGraph::Shared &item : problem.graph.shared) {
    item.time.clear();
    item.syncBytes = 0;
    for (auto [inFlight, cap] : kinds)
      item.time.push_back(static_cast<double>(item.bytes) / cap);
  }
  // Of a value and its gradient, only one end holds one for each micro-batch in flight.
  for (Chunk &chunk : problem.chunks) {
    auto [inFlight, cap] = kinds[chunk.deviceKind];
    chunk.latency = 0;
    chunk.timePerByte = inFlight / cap / 4;
  }
  return problem;
}

} // namespace gpipe
