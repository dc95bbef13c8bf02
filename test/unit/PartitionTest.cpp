#include "Solver/Checker.h"
#include "formats/Error.h"

#include <algorithm>
#include <gtest/gtest.h>
#include <numeric>
#include <random>

namespace gpipe {
namespace {

constexpr int64_t kAmple = int64_t{1} << 60;

/// On ranks that are all alike, where a byte takes a unit of time to send.
PartitionProblem problemOn(const std::vector<int> &placement) {
  PartitionProblem problem;
  for (int rank : placement)
    problem.chunks.push_back({.rank = rank, .timePerByte = 1});
  problem.memory.assign(std::ranges::max(placement) + 1, kAmple);
  return problem;
}

void addChain(CostGraph &graph, const std::vector<double> &times, double bytes) {
  for (size_t index = 0; index < times.size(); ++index) {
    int node = static_cast<int>(graph.nodes.size());
    graph.nodes.push_back({{times[index]}});
    if (index > 0)
      graph.tensors.push_back({node - 1, {node}, bytes});
  }
}

std::vector<double> loadsOf(const PartitionProblem &problem, const std::vector<int> &chunkOf) {
  std::vector<double> loads;
  for (const PartitionCheck::Rank &rank : checkPartition(problem, chunkOf).ranks)
    loads.push_back(rank.load);
  return loads;
}

TEST(PartitionChecker, ChargesATensorOnceAtEachEndOverTheLinkOnThatSide) {
  PartitionProblem problem = problemOn({0, 1, 2, 3});
  problem.chunks[0].latency = 100;
  problem.chunks[1].latency = 200;
  problem.chunks[2].latency = 300;
  problem.graph.nodes.assign(5, {{0}});
  problem.graph.tensors = {{0, {3, 4}, 5}};
  std::vector<int> chunkOf = {0, 1, 2, 3, 3};
  EXPECT_EQ(loadsOf(problem, chunkOf), (std::vector<double>{105, 0, 0, 305}));
  problem.graph.tensors = {{1, {0, 2}, 5, false}};
  EXPECT_EQ(loadsOf(problem, chunkOf), (std::vector<double>{105, 205, 205, 0}));
  problem.graph.tensors = {{0, {1}, 0}};
  EXPECT_EQ(loadsOf(problem, chunkOf), (std::vector<double>{0, 0, 0, 0}));
}

TEST(PartitionChecker, AddsUpARanksChunks) {
  PartitionProblem problem = problemOn({0, 1, 1, 0});
  problem.chunks[0].inFlight = 3;
  addChain(problem.graph, {10, 20, 30, 40}, 1);
  for (int node = 0; node < 4; ++node)
    problem.graph.nodes[node] = {problem.graph.nodes[node].time, 1000, 100, node};
  problem.graph.shared = {{{0, 3}, 50, {0.5}, 7}, {{0, 1, 2}, 20, {0.25}, 4}};
  PartitionCheck check = checkPartition(problem, std::vector{0, 1, 2, 3});
  EXPECT_EQ(check.ranks[0].load, 50 + 2 + 0.5 + 0.25 + 4);
  EXPECT_EQ(check.ranks[1].load, 50 + 2 + 0.25 + 4);
  EXPECT_EQ(check.ranks[0].bytes, 2000 + 400 + 3 + 70);
  EXPECT_EQ(check.ranks[1].bytes, 2000 + 200 + 2 + 20);
}

TEST(PartitionChecker, NamesEachBrokenConstraint) {
  PartitionProblem problem = problemOn({0, 1});
  addChain(problem.graph, {1, 1, 1}, 1);
  auto violation = [&](std::vector<int> chunks) {
    return checkPartition(problem, chunks).violation;
  };
  EXPECT_EQ(violation({0, 0, 0}), "");
  EXPECT_EQ(violation({0, 0, 2}), "not every node has a chunk");
  EXPECT_EQ(violation({0, 1, 0}), "node 2 comes before its producer, node 1");
  problem.fillsEveryChunk = true;
  EXPECT_EQ(violation({0, 0, 0}), "a chunk is empty");
  problem.graph.nodes[2].bytes = kAmple * 2;
  EXPECT_EQ(violation({0, 0, 1}), "rank 1 is out of memory");
  problem.graph.cutsBefore = {1};
  EXPECT_EQ(violation({0, 0, 1}), "there is no cut before node 1");
  problem.graph.nodes[1].pinnedRank = 0;
  EXPECT_EQ(violation({0, 1, 1}), "node 1 is not on rank 0");
}

/// Each seed turns on its own mix of features.
class RandomProblem {
public:
  explicit RandomProblem(unsigned seed) : random(seed) {}

  PartitionProblem make(const std::vector<int> &placement, int count) {
    problem = problemOn(placement);
    nodes = count;
    problem.fillsEveryChunk = oneIn(2);
    addDevices();
    for (int node = 0; node < nodes; ++node)
      problem.graph.nodes.push_back({times(oneIn(3) ? 2 : 30), below(9), below(4), below(9)});
    addTensors();
    for (int item = oneIn(2) ? 0 : below(4); item > 0; --item)
      problem.graph.shared.push_back(
          {{below(nodes), below(nodes), below(nodes)}, below(9), times(5), amount(5)});
    addConstraints();
    return problem;
  }

private:
  int below(int end) { return static_cast<int>(random() % end); }
  bool oneIn(int count) { return below(count) == 0; }
  double amount(int end) { return oneIn(6) ? 0 : below(end * 7) / 7.0; }
  std::vector<double> times(int end) { return {amount(end), amount(end), amount(2 * end)}; }

  void addDevices() {
    bool devicesDiffer = oneIn(3), linksDiffer = oneIn(3);
    int shift = below(3);
    double latency = amount(2), timePerByte = amount(2);
    for (Chunk &chunk : problem.chunks)
      chunk = {chunk.rank, devicesDiffer ? (chunk.rank + shift) % 3 : 0, 1 + below(6) / 2.0,
               linksDiffer ? amount(4) : latency, linksDiffer ? amount(3) : timePerByte};
  }

  void addTensors() {
    std::vector<CostGraph::Tensor> &tensors = problem.graph.tensors;
    int reach = 1 + below(4);
    bool hasGradients = oneIn(2);
    for (int node = 0; node + 1 < nodes; ++node) {
      if (oneIn(6))
        continue;
      std::vector<int> consumers(1 + below(2));
      for (int &consumer : consumers)
        consumer = std::min(node + 1 + below(oneIn(8) ? nodes : reach), nodes - 1);
      tensors.push_back({node, consumers, amount(8)});
      if (hasGradients)
        tensors.push_back({consumers.front(), {node}, amount(8), false});
    }
    for (int stray = below(3); stray > 0; --stray)
      tensors.push_back({below(nodes), {below(nodes), below(nodes)}, amount(8), oneIn(8)});
    // No tensor then orders the odd nodes.
    if (oneIn(4))
      for (CostGraph::Tensor &tensor : tensors)
        tensor.orders &= tensor.producer % 2 == 0 &&
                         std::ranges::none_of(tensor.consumers, [](int node) { return node % 2; });
  }

  void addConstraints() {
    int ranks = static_cast<int>(problem.memory.size());
    if (oneIn(2))
      for (int64_t &memory : problem.memory)
        memory = 8 + nodes * (7 + below(7)) / ranks;
    for (int pin = oneIn(4) ? 1 + below(2) : 0; pin > 0; --pin)
      problem.graph.nodes[below(nodes)].pinnedRank = below(ranks);
    if (oneIn(5))
      problem.graph.cutsBefore = {below(nodes)};
  }

  std::mt19937 random;
  PartitionProblem problem;
  int nodes = 0;
};

/// Gives the checker every way to place the rest of the nodes that keeps the tensors in order.
void bruteForce(const PartitionProblem &problem, std::vector<int> &chunkOf,
                std::optional<double> &best) {
  int node = static_cast<int>(chunkOf.size()), first = 0;
  if (node == std::ssize(problem.graph.nodes)) {
    PartitionCheck check = checkPartition(problem, chunkOf);
    if (check.violation.empty() && (!best || check.bottleneck < *best))
      best = check.bottleneck;
    return;
  }
  for (const CostGraph::Tensor &tensor : problem.graph.tensors)
    if (tensor.orders && tensor.producer < node && std::ranges::count(tensor.consumers, node) > 0)
      first = std::max(first, chunkOf[tensor.producer]);
  for (int chunk = first; chunk < std::ssize(problem.chunks); ++chunk) {
    chunkOf.push_back(chunk);
    bruteForce(problem, chunkOf, best);
    chunkOf.pop_back();
  }
}

std::optional<double> optimumOf(const PartitionProblem &problem) {
  std::vector<int> chunkOf;
  std::optional<double> best;
  bruteForce(problem, chunkOf, best);
  return best;
}

void expectTruthful(const PartitionProblem &problem, const Partition &partition, double optimum) {
  constexpr double kRounding = 1e-6;
  PartitionCheck check = checkPartition(problem, partition.chunkOf);
  EXPECT_EQ(check.violation, "");
  EXPECT_NEAR(partition.bottleneck, check.bottleneck, kRounding);
  EXPECT_LE(partition.lowerBound, optimum + kRounding);
  if (partition.isExact) {
    EXPECT_NEAR(partition.bottleneck, optimum, kRounding);
    EXPECT_EQ(partition.lowerBound, partition.bottleneck);
  }
}

std::vector<int> oneChunkEach(int ranks) {
  std::vector<int> placement(ranks);
  std::iota(placement.begin(), placement.end(), 0);
  return placement;
}

/// Stops at once, or part of the way through each search and bound.
constexpr double kSmallEfforts[] = {0, 1e-4, 3e-4, 1e-3, 3e-3};

TEST(Partition, MatchesBruteForce) {
  for (unsigned seed = 0; seed < 1600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    PartitionProblem problem =
        RandomProblem(seed).make(oneChunkEach(1 + seed % 4), 1 + seed / 4 % 9);
    std::optional<double> optimum = optimumOf(problem);
    std::optional<Partition> partition = solvePartition(problem);
    ASSERT_EQ(partition.has_value(), optimum.has_value());
    if (!optimum)
      continue;
    EXPECT_TRUE(partition->isExact);
    expectTruthful(problem, *partition, *optimum);
    for (double effort : kSmallEfforts) {
      problem.effort = effort;
      if (std::optional<Partition> hasty = solvePartition(problem))
        expectTruthful(problem, *hasty, *optimum);
    }
  }
}

TEST(Partition, IsTruthfulWithSeveralChunksARank) {
  std::vector<std::vector<int>> placements = {{0, 1, 0, 1},       {0, 1, 1, 0}, {0, 1, 2, 0, 1, 2},
                                              {0, 1, 2, 2, 1, 0}, {0, 1, 0},    {0, 0}};
  int feasible = 0, found = 0;
  for (unsigned seed = 0; seed < 360 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    PartitionProblem problem = RandomProblem(seed).make(placements[seed % 6], 4 + seed / 6 % 4);
    std::optional<double> optimum = optimumOf(problem);
    std::optional<Partition> partition = solvePartition(problem);
    ASSERT_TRUE(optimum || !partition);
    feasible += optimum.has_value();
    found += partition.has_value();
    if (partition)
      expectTruthful(problem, *partition, *optimum);
  }
  EXPECT_GE(found, 0.95 * feasible);
}

// These are too large for brute force, but any partition refutes a bound that is above it.
TEST(Partition, AgreesWithItselfAtEveryEffort) {
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    PartitionProblem problem = RandomProblem(seed).make(oneChunkEach(2 + seed % 7), 20 + seed % 40);
    std::vector<std::optional<Partition>> answers;
    double best = std::numeric_limits<double>::infinity();
    for (double effort : {0.0, 0.003, 0.01, 0.1}) {
      problem.effort = effort;
      if (answers.emplace_back(solvePartition(problem)))
        best = std::min(best, answers.back()->bottleneck);
    }
    for (const std::optional<Partition> &answer : answers)
      if (answer)
        expectTruthful(problem, *answer, best);
  }
}

TEST(Partition, BoundsAGraphWithManyFreeNodes) {
  // Beside a row of 60 steps are sums of gradients, which no tensor orders. Wherever they go, the
  // two ranks at a cut of the row each pay for a value and for a gradient.
  PartitionProblem problem = problemOn(oneChunkEach(3));
  addChain(problem.graph, std::vector<double>(60, 10), 20);
  for (int step = 0; step + 2 < 60; ++step) {
    problem.graph.nodes.push_back({{0.01}});
    problem.graph.tensors.push_back({step + 1, {60 + step}, 5, false});
    problem.graph.tensors.push_back({step + 2, {60 + step}, 5, false});
    problem.graph.tensors.push_back({60 + step, {step}, 5, false});
  }
  // Two sums straddle each cut, which so costs 30: the stages take 21, 18 and 21 steps.
  Partition partition = solvePartition(problem).value();
  EXPECT_GE(partition.lowerBound, 240 - 1e-6);
  EXPECT_NEAR(partition.bottleneck, 240.2, 0.02);
}

TEST(Partition, CutsAcrossParallelBranches) {
  // Only a cut through the middle of both halves the time without sending much.
  PartitionProblem problem = problemOn({0, 1});
  addChain(problem.graph, {30, 30, 10, 10}, 100);
  addChain(problem.graph, {1, 1, 21, 21}, 100);
  problem.graph.tensors[1].bytes = problem.graph.tensors[4].bytes = 1;
  Partition partition = solvePartition(problem).value();
  EXPECT_EQ(partition.chunkOf, (std::vector{0, 0, 1, 1, 0, 0, 1, 1}));
  EXPECT_EQ(partition.bottleneck, 64);
}

TEST(Partition, EvensOutTheChunksBesideTheBottleneck) {
  PartitionProblem problem = problemOn(oneChunkEach(9));
  std::vector<double> times(400, 1);
  times.push_back(1000);
  addChain(problem.graph, times, 0);
  std::vector<double> even(8, 50);
  even.push_back(1000);
  EXPECT_EQ(loadsOf(problem, solvePartition(problem).value().chunkOf), even);
}

TEST(Partition, PrefersFewBytesBesideTheBottleneck) {
  PartitionProblem problem = problemOn({0, 1, 2});
  addChain(problem.graph, {10, 1, 1, 10, 100}, 3);
  problem.graph.tensors[2].bytes = 1;
  EXPECT_EQ(solvePartition(problem).value().chunkOf, (std::vector{0, 0, 0, 1, 2}));
}

TEST(Partition, GivesTheRankOfAHeavyChunkALightOne) {
  for (const std::vector<int> &placement :
       {std::vector{0, 1, 2, 3, 0, 1, 2, 3}, std::vector{0, 1, 2, 3, 3, 2, 1, 0}}) {
    PartitionProblem problem = problemOn(placement);
    problem.fillsEveryChunk = true;
    std::vector<double> times(330, 1);
    times.push_back(70);
    addChain(problem.graph, times, 0);
    Partition partition = solvePartition(problem).value();
    EXPECT_EQ(partition.bottleneck, 100);
    EXPECT_TRUE(partition.isExact);
    for (int chunk = 0; chunk < 7; ++chunk) {
      auto nodes = std::ranges::count(partition.chunkOf, chunk);
      EXPECT_NEAR(nodes, placement[chunk] == placement.back() ? 30 : 50, 5) << "chunk " << chunk;
    }
  }
}

TEST(Partition, BoundsTheTransfersOfAGraphWithTooManyCutsToList) {
  // Beside each of 60 steps in a row is a source that could go to any earlier chunk.
  PartitionProblem problem = problemOn(oneChunkEach(4));
  addChain(problem.graph, std::vector<double>(60, 100), 200);
  for (int step = 0; step < 60; ++step) {
    problem.graph.nodes.push_back({{2}});
    problem.graph.tensors.push_back({60 + step, {step}, 1});
  }
  Partition partition = solvePartition(problem).value();
  // Six cut ends cost 1,200, so the mean rank takes 1,830.
  EXPECT_GE(partition.lowerBound, 1829);
  EXPECT_LE(partition.bottleneck, 16 * 102 + 200);
}

TEST(Partition, RejectsAMalformedProblem) {
  PartitionProblem problem = problemOn({0, 1});
  addChain(problem.graph, {1, 1}, 1);
  problem.graph.tensors.front().consumers = {2};
  EXPECT_THROW(solvePartition(problem), Error);
}

} // namespace
} // namespace gpipe
