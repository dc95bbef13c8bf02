// A partition whose loads follow its vertices as they move, and the local search over it.

#pragma once

#include "Solver/Hypergraph.h"

#include <map>

namespace gpipe::solver {

/// In falling order of importance.
struct Score {
  /// The memory that ranks lack, in all.
  double overflow = kNever;
  double bottleneck = kNever;
  /// The sum of the squares of the loads.
  double spread = kNever;

  bool beats(const Score &other) const;
};

class Assignment {
public:
  Assignment(const Hypergraph &graph, const Pipeline &pipeline, std::vector<int> chunks);

  const std::vector<int> &chunks() const { return chunkOf; }
  Score score() const;
  double loadOf(int rank) const { return ranks[rank].load; }
  /// All but scratch.
  double bytesOf(int rank) const;
  double overflowOf(const Bin &bin) const;
  /// The largest on the bin's rank, outside its chunk.
  double scratchBeside(const Bin &bin) const;

  /// Moves single vertices for as long as that improves the score. Unless memory is short, no
  /// chunk's time rises above `mostTime`.
  void improve(double mostTime, Work &work);

private:
  struct Rank {
    double load = 0, bytes = 0;
    std::vector<int> chunks;
  };
  struct ChunkState {
    int vertices = 0, segment = 0;
    double time = 0, held = 0;
    /// How many vertices have each size.
    std::map<double, int> scratch;

    double largestScratch() const { return scratch.empty() ? 0 : scratch.rbegin()->first; }
  };

  /// `sign` is 1 to add to the totals, and -1 to take from them.
  void countVertex(int vertex, int sign);
  void countNet(const Net &net, int sign);
  void move(int vertex, int chunk, Work &work);
  std::vector<int> findMoves(int vertex) const;

  const Hypergraph &graph;
  const Pipeline &pipeline;
  std::vector<int> chunkOf;
  std::vector<Rank> ranks;
  std::vector<ChunkState> states;
  /// For `countNet`: the chunks with an end, and what each rank pays, or -1.
  std::vector<int> touched;
  std::vector<double> charges;
};

} // namespace gpipe::solver
