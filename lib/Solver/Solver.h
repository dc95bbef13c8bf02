// Places the nodes of a graph in a row of chunks, so that the largest load of a rank is smallest.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace gpipe {

/// No figure is negative. Times are in any one unit.
struct CostGraph {
  struct Node {
    /// By kind of device.
    std::vector<double> time;
    /// A rank needs the sum of its nodes' `bytes`, the sum of their `heldBytes` times their chunk's
    /// `inFlight`, and the largest of their `scratchBytes`.
    int64_t bytes = 0, heldBytes = 0, scratchBytes = 0;
    int pinnedRank = -1;
  };

  /// Each rank that a tensor enters or leaves pays for it once, over the link on that side of the
  /// chunk. If that leaves a choice of links, it pays over the dearest. One of no bytes is free.
  struct Tensor {
    int producer = 0;
    std::vector<int> consumers;
    double bytes = 0;
    /// No consumer may be in an earlier chunk. A cycle of such tensors keeps its nodes in one
    /// chunk.
    bool orders = true;
  };

  struct Shared {
    std::vector<int> users;
    /// Both are paid once by each rank with a user. `time` is by kind of device, or empty.
    int64_t bytes = 0;
    std::vector<double> time;
    /// Each such rank pays for it as for a tensor, if there are several.
    double syncBytes = 0;
  };

  std::vector<Node> nodes;
  std::vector<Tensor> tensors;
  std::vector<Shared> shared;
  /// Every node numbered below one of these is in an earlier chunk than all the other nodes.
  std::vector<int> cutsBefore;
};

/// The chunks of a rank all have one kind of device.
struct Chunk {
  int rank = 0, deviceKind = 0;
  double inFlight = 1;
  /// Of the link to the next chunk. Neighbouring chunks of one rank have no link between them, and
  /// share those on either side.
  double latency = 0, timePerByte = 0;
};

struct PartitionProblem {
  CostGraph graph;
  std::vector<Chunk> chunks;
  /// By rank.
  std::vector<int64_t> memory;
  bool fillsEveryChunk = false;
  /// Scales the limit on work, which is counted, so that the answer is the same on every host.
  double effort = 1;
};

struct Partition {
  std::vector<int> chunkOf;
  /// The largest load of a rank, over all its chunks, and what no partition can beat.
  double bottleneck = 0, lowerBound = 0;
  bool isExact = false;
};

/// Returns nothing if it finds no partition that fits the memory, the pins and the cuts.
std::optional<Partition> solvePartition(const PartitionProblem &problem);

} // namespace gpipe
