// A set of candidate cuts, and the load of a chunk between any two of them.

#pragma once

#include "Solver/Ideals.h"

namespace gpipe::solver {

/// Cuts are numbered so that each comes after all that it contains: the first has no vertex before
/// it, and the last has all.
class Cuts {
public:
  /// Every prefix of the order, and the ideals.
  Cuts(const Hypergraph &graph, const Pipeline &pipeline, Order order, const Ideals &ideals,
       Work &work);

  /// How many nets the prefixes of an order cut, in all. Their `Cuts` hold an entry for each.
  static int64_t countCrossings(const Hypergraph &graph, const Order &order);

  int size() const { return static_cast<int>(cuts.size()); }
  double weight(int cut) const { return static_cast<double>(cuts[cut].weight); }
  double sentBytes(int cut) const { return cuts[cut].sentBytes; }
  /// The work of one call of `load` or `usage`.
  int64_t workOfLoad() const { return 6 + 2 * std::ssize(crossings) / size(); }

  struct Usage {
    double time, transferTime;
    /// All but scratch.
    double bytes;
  };
  /// As if the chunk were its rank's only one. `to` must contain `from`.
  Usage usage(const Bin &bin, int from, int to) const;

  /// Of the bin's rank, or `kNever` if the chunk cannot lie between these cuts.
  double load(const Bin &bin, int from, int to) const;

  /// At most `load`, and much quicker.
  double leastLoad(const Bin &bin, int from, int to) const;

  /// If not, no chunk that starts at or before `from`, and ends at or after `to`, has a load within
  /// `ceiling`.
  bool mightFit(const Bin &bin, int from, int to, double ceiling) const;

  /// The time of the vertices between two cuts.
  double time(const Bin &bin, int from, int to) const {
    return times[cuts[to].times + bin.kind] - times[cuts[from].times + bin.kind];
  }

  /// By vertex, given the cut before each chunk and after the last.
  std::vector<int> chunksOf(std::span<const int> chain) const;

private:
  /// A net with ends on both sides of a cut.
  struct Crossing {
    int net, endsBefore;
    bool isProducedBefore;
  };

  struct Cut {
    /// Positions below `prefix` are before the cut, and none from `end` on is.
    int prefix = 0, end = 0;
    /// Where its entries are, in the arrays of those names.
    size_t extras = 0, extrasEnd = 0, crossings = 0, crossingsEnd = 0, times = 0;
    /// In whole units, and at least one a vertex, so that it orders cuts exactly.
    int64_t weight = 0;
    /// Like `times`, these include the nets that lie wholly before it.
    double bytes = 0, held = 0;
    double sentBytes = 0;
    /// The crossing nets whose ends are all near, and the positions that they span.
    int shortNets = 0, shortFirst = 0, shortLast = 0;
    double shortBytes = 0;
  };

  /// The most of each figure up to a cut, or the least from it on.
  struct Envelope {
    int position;
    double bytes, held;
  };

  const Vertex &at(int position) const { return graph.vertices[order[position]]; }
  std::span<const int> extrasOf(const Cut &cut) const;
  bool isBefore(int position, const Cut &cut) const;
  bool contains(const Cut &outer, const Cut &inner) const;
  bool honoursPins(const Bin &bin, const Cut &from, const Cut &to) const;
  bool scratchFits(const Cut &from, const Cut &to, double room) const;

  void indexOrder();
  Cut extend(const Cut &parent, int position);
  void crossNets(const Cut &parent, int vertex, Cut &cut);
  void findEnvelopes();

  const Hypergraph &graph;
  int kinds, shortSpan;
  Order order;
  double unitsAWeight;

  std::vector<Cut> cuts;
  std::vector<int> extras;
  std::vector<Crossing> crossings;
  std::vector<double> times;

  std::vector<Envelope> most, least;
  /// By cut, and then by kind.
  std::vector<double> mostTimes, leastTimes;

  /// By net, the first and the last position of an end.
  std::vector<std::pair<int, int>> spans;
  std::vector<int> pinnedPositions;
  /// By position: the next with more scratch, the greatest `earliest` before it, and the least
  /// `latest` from it on.
  std::vector<int> moreScratch, earliestBefore, latestFrom;
};

} // namespace gpipe::solver
