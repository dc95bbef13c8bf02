#include "Solver/Checker.h"

#include "formats/Error.h"

#include <algorithm>
#include <map>
#include <set>

namespace gpipe {
namespace {

/// What each rank pays for one tensor.
class Bill {
public:
  Bill(const std::vector<Chunk> &chunks, double bytes) : chunks(chunks), bytes(bytes) {}

  void connect(int one, int other) {
    if (bytes == 0 || chunks[one].rank == chunks[other].rank)
      return;
    charge(one, other);
    charge(other, one);
  }

  void addTo(PartitionCheck &check) const {
    for (auto [rank, time] : times) {
      check.ranks[rank].load += time;
      check.ranks[rank].transferTime += time;
    }
  }

private:
  void charge(int chunk, int towards) {
    int rank = chunks[chunk].rank, step = towards > chunk ? 1 : -1;
    while (chunks[chunk + step].rank == rank)
      chunk += step;
    const Chunk &link = chunks[std::min(chunk, chunk + step)];
    times[rank] = std::max(times[rank], link.latency + bytes * link.timePerByte);
  }

  const std::vector<Chunk> &chunks;
  double bytes;
  std::map<int, double> times;
};

void addNodes(const PartitionProblem &problem, std::span<const int> chunkOf,
              PartitionCheck &check) {
  std::vector<double> held(problem.chunks.size());
  std::vector<int64_t> scratch(check.ranks.size());
  for (size_t number = 0; number < chunkOf.size(); ++number) {
    const CostGraph::Node &node = problem.graph.nodes[number];
    const Chunk &chunk = problem.chunks[chunkOf[number]];
    check.ranks[chunk.rank].load += node.time[chunk.deviceKind];
    check.ranks[chunk.rank].bytes += static_cast<double>(node.bytes);
    held[chunkOf[number]] += static_cast<double>(node.heldBytes);
    scratch[chunk.rank] = std::max(scratch[chunk.rank], node.scratchBytes);
  }
  for (size_t chunk = 0; chunk < held.size(); ++chunk)
    check.ranks[problem.chunks[chunk].rank].bytes += held[chunk] * problem.chunks[chunk].inFlight;
  for (size_t rank = 0; rank < scratch.size(); ++rank)
    check.ranks[rank].bytes += static_cast<double>(scratch[rank]);
}

void addShared(const std::vector<Chunk> &chunks, const CostGraph::Shared &shared,
               std::span<const int> chunkOf, PartitionCheck &check) {
  std::set<int> used;
  std::map<int, int> kindOfRank;
  for (int user : shared.users) {
    used.insert(chunkOf[user]);
    kindOfRank[chunks[chunkOf[user]].rank] = chunks[chunkOf[user]].deviceKind;
  }
  for (auto [rank, kind] : kindOfRank) {
    check.ranks[rank].bytes += static_cast<double>(shared.bytes);
    check.ranks[rank].load += shared.time.empty() ? 0 : shared.time[kind];
  }
  Bill bill(chunks, shared.syncBytes);
  for (int one : used)
    for (int other : used)
      bill.connect(one, other);
  bill.addTo(check);
}

std::string findViolation(const PartitionProblem &problem, std::span<const int> chunkOf,
                          const PartitionCheck &check) {
  const CostGraph &graph = problem.graph;
  for (const CostGraph::Tensor &tensor : graph.tensors)
    for (int consumer : tensor.consumers)
      if (tensor.orders && chunkOf[consumer] < chunkOf[tensor.producer])
        return concat("node ", consumer, " comes before its producer, node ", tensor.producer);
  for (size_t node = 0; node < chunkOf.size(); ++node)
    if (int rank = graph.nodes[node].pinnedRank;
        rank >= 0 && rank != problem.chunks[chunkOf[node]].rank)
      return concat("node ", node, " is not on rank ", rank);
  for (int cut : graph.cutsBefore)
    if (cut > 0 && std::ranges::max(chunkOf.first(cut)) >= std::ranges::min(chunkOf.subspan(cut)))
      return concat("there is no cut before node ", cut);
  if (problem.fillsEveryChunk &&
      std::set(chunkOf.begin(), chunkOf.end()).size() < problem.chunks.size())
    return "a chunk is empty";
  for (size_t rank = 0; rank < check.ranks.size(); ++rank)
    if (check.ranks[rank].bytes > static_cast<double>(problem.memory[rank]))
      return concat("rank ", rank, " is out of memory");
  return "";
}

} // namespace

PartitionCheck checkPartition(const PartitionProblem &problem, std::span<const int> chunkOf) {
  PartitionCheck check;
  check.ranks.resize(problem.memory.size());
  auto isChunk = [&](int chunk) { return chunk >= 0 && chunk < std::ssize(problem.chunks); };
  if (chunkOf.size() != problem.graph.nodes.size() || !std::ranges::all_of(chunkOf, isChunk)) {
    check.violation = "not every node has a chunk";
    return check;
  }

  addNodes(problem, chunkOf, check);
  for (const CostGraph::Tensor &tensor : problem.graph.tensors) {
    Bill bill(problem.chunks, tensor.bytes);
    for (int consumer : tensor.consumers)
      bill.connect(chunkOf[tensor.producer], chunkOf[consumer]);
    bill.addTo(check);
  }
  for (const CostGraph::Shared &shared : problem.graph.shared)
    addShared(problem.chunks, shared, chunkOf, check);
  for (const PartitionCheck::Rank &rank : check.ranks)
    check.bottleneck = std::max(check.bottleneck, rank.load);
  check.violation = findViolation(problem, chunkOf, check);
  return check;
}

} // namespace gpipe
