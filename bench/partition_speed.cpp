// Times the partitioner at the planner's effort, on graphs shaped like transformers and U-Nets.

#include "Solver/Solver.h"

#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <string>

using namespace gpipe;

namespace {

constexpr double kMegabyte = 1e6;

/// Each node is a forward kernel with its backward ones, on a fast and on a slow kind of device.
struct Builder {
  int add(double time, double megabytes, const std::vector<int> &inputs, bool hasGradient = true) {
    int node = static_cast<int>(graph.nodes.size());
    auto bytes = static_cast<int64_t>(megabytes * kMegabyte);
    graph.nodes.push_back({{time, time > 100 ? 3 * time : 1.5 * time}, 0, bytes, bytes});
    graph.tensors.push_back({node, {}, megabytes * kMegabyte});
    hasGradients.push_back(hasGradient);
    for (int input : inputs) {
      graph.tensors[input].consumers.push_back(node);
      if (hasGradients[input])
        gradients.push_back({node, {input}, graph.tensors[input].bytes, false});
    }
    return node;
  }

  int pointwise(int kernels, double megabytes, int input, bool hasGradient = true) {
    for (; kernels > 0; --kernels)
      input = add(5 + 2 * megabytes, megabytes, {input}, hasGradient);
    return input;
  }

  int product(double time, double megabytes, int input) {
    int node = add(time, megabytes, {input});
    graph.nodes[node].bytes = static_cast<int64_t>(time * kMegabyte / 2);
    return node;
  }

  CostGraph finish() {
    graph.tensors.insert(graph.tensors.end(), gradients.begin(), gradients.end());
    return graph;
  }

  CostGraph graph;
  std::vector<bool> hasGradients;
  std::vector<CostGraph::Tensor> gradients;
};

/// 30 nodes a layer. Every layer reads the mask and the rotary tables.
CostGraph transformer(int layers) {
  Builder model;
  int tokens = model.add(5, 0.01, {}, false), angles = model.pointwise(3, 0.5, tokens, false);
  int mask = model.pointwise(4, 4, tokens, false);
  int cosines = model.pointwise(1, 0.5, angles, false);
  int sines = model.pointwise(1, 0.5, angles, false);
  int state = model.add(60, 16, {tokens}), embedding = state;
  for (int layer = 0; layer < layers; ++layer) {
    auto rotate = [&](int value) {
      return model.add(40, 16, {value, model.pointwise(2, 16, value), cosines, sines});
    };
    int normed = model.pointwise(2, 16, state);
    int query = rotate(model.product(400, 16, normed));
    int key = model.pointwise(1, 16, rotate(model.product(110, 16, normed)));
    int value = model.pointwise(2, 16, model.product(110, 4, normed));
    int scores = model.add(500, 128, {model.add(200, 128, {query, key}), mask});
    int mixed = model.pointwise(2, 16, model.add(200, 16, {scores, value}));
    state = model.add(35, 16, {state, model.product(400, 16, mixed)});
    normed = model.pointwise(2, 16, state);
    int gate = model.pointwise(1, 56, model.product(1400, 56, normed));
    int hidden = model.add(120, 56, {gate, model.product(1400, 56, normed)});
    state = model.add(35, 16, {state, model.product(1400, 16, hidden)});
  }
  int logits = model.product(5000, 200, model.pointwise(2, 16, state));
  model.add(700, 0.001, {logits});
  model.graph.shared.push_back({{embedding, logits}, 2'000'000'000, {50, 100}, 8 * kMegabyte});
  return model.finish();
}

/// 20 nodes a block. Every block reads the time step, and those going up read one going down.
CostGraph uNet(int blocks) {
  Builder model;
  int step = model.pointwise(4, 0.01, model.add(5, 0.01, {})), state = model.add(50, 32, {});
  std::vector<int> skips;
  for (int block = 0; block < blocks; ++block) {
    bool descends = block < blocks / 2;
    double megabytes = 32 >> 8 * (descends ? block : blocks - 1 - block) / blocks;
    if (!descends) {
      state = model.add(20, megabytes, {state, skips.back()});
      skips.pop_back();
    }
    int hidden = model.product(600, megabytes, model.pointwise(4, megabytes, state));
    hidden = model.add(20, megabytes, {hidden, model.pointwise(3, 0.01, step)});
    hidden = model.product(600, megabytes, model.pointwise(7, megabytes, hidden));
    state = model.add(20, megabytes, {hidden, model.product(90, megabytes, state)});
    if (descends)
      skips.push_back(state);
  }
  return model.finish();
}

enum class Hosts : uint8_t { Alike, Mixed, Tight };

void measure(const std::string &name, const CostGraph &graph, int ranks, int chunksEach,
             Hosts hosts, double effort) {
  PartitionProblem problem{.graph = graph, .fillsEveryChunk = true, .effort = effort};
  int chunks = ranks * chunksEach;
  double bytes = 0;
  for (const CostGraph::Node &node : graph.nodes)
    bytes += static_cast<double>(node.bytes) + 0.75 * static_cast<double>(node.heldBytes * chunks);
  problem.memory.assign(ranks, static_cast<int64_t>(hosts == Hosts::Tight ? bytes / ranks : 1e18));
  for (int chunk = 0; chunk < chunks; ++chunk) {
    int rank = chunk % ranks;
    problem.chunks.push_back({rank, hosts == Hosts::Mixed && rank >= ranks / 2,
                              static_cast<double>(chunks - chunk), 10,
                              1 / (rank % 8 == 7 ? 40e3 : 300e3)});
  }
  std::clock_t start = std::clock();
  std::optional<Partition> partition = solvePartition(problem);
  double spent = 1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  std::printf("%-12s %6zu %5d %6d %-13s %7.1f", name.c_str(), graph.nodes.size(), ranks, chunksEach,
              hosts == Hosts::Alike   ? "alike"
              : hosts == Hosts::Mixed ? "two kinds"
                                      : "tight memory",
              spent);
  if (partition)
    std::printf(" %10.1f %5.2f%%\n", partition->bottleneck,
                100 * (partition->bottleneck / partition->lowerBound - 1));
  else
    std::printf(" %10s\n", "no fit");
}

} // namespace

int main(int argc, char **argv) {
  double effort = argc > 1 ? std::strtod(argv[1], nullptr) : 0.05;
  std::printf("%-12s %6s %5s %6s %-13s %7s %10s %6s\n", "graph", "nodes", "ranks", "chunks",
              "devices", "CPU ms", "load", "gap");
  struct Size {
    int layers, ranks, chunks;
  };
  for (Size size : {Size{16, 2, 1},
                    {16, 8, 1},
                    {16, 4, 2},
                    {100, 8, 1},
                    {100, 64, 1},
                    {100, 128, 1},
                    {100, 64, 2},
                    {160, 8, 1},
                    {1000, 64, 1}})
    for (Hosts hosts : {Hosts::Alike, Hosts::Mixed, Hosts::Tight})
      measure("transformer", transformer(size.layers), size.ranks, size.chunks, hosts, effort);
  for (Size size : {Size{24, 2, 1}, {24, 8, 1}, {24, 4, 2}})
    for (Hosts hosts : {Hosts::Alike, Hosts::Mixed, Hosts::Tight})
      measure("U-Net", uNet(size.layers), size.ranks, size.chunks, hosts, effort);
}
