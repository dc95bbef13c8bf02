// The chunks of a partition problem, with all that the solver needs to know of each.

#pragma once

#include "Solver/Solver.h"

#include <limits>

namespace gpipe::solver {

constexpr double kNever = std::numeric_limits<double>::infinity();
/// Loads that differ by less than this fraction are equal.
constexpr double kTolerance = 1e-9;

/// The steps that a search may still take. One is a few nanoseconds.
class Work {
public:
  explicit Work(int64_t steps) : steps(steps) {}
  /// Borrows a part of what is left, and gives back what it does not spend.
  Work(Work &whole, double part)
      : steps(static_cast<int64_t>(part * static_cast<double>(whole.left()))), lender(&whole) {
    whole.spend(steps);
  }
  Work(const Work &) = delete;
  Work &operator=(const Work &) = delete;
  ~Work() {
    if (lender)
      lender->spend(-steps);
  }

  void spend(int64_t count) { steps -= count; }
  int64_t left() const { return steps > 0 ? steps : 0; }
  bool isSpent() const { return steps <= 0; }

private:
  int64_t steps;
  Work *lender = nullptr;
};

struct Route {
  double latency = 0, timePerByte = 0;

  double timeOf(double bytes) const { return bytes > 0 ? latency + bytes * timePerByte : 0; }
  bool operator==(const Route &) const = default;
};

/// A chunk, as a place to put nodes.
struct Bin {
  int chunk, rank, kind;
  double inFlight, memory;
  bool mayBeEmpty;
  /// To the nearest other rank on each side.
  Route before, after;
  /// What the rank's other chunks take, while this one is solved for.
  double otherLoad = 0, otherScratch = 0;
  /// The most time that this chunk's nodes may take.
  double mostTime = kNever;
};

struct Pipeline {
  explicit Pipeline(const PartitionProblem &problem);

  int size() const { return static_cast<int>(bins.size()); }
  bool isInterleaved() const { return firstBins.size() < bins.size(); }
  /// How much uneven chunks count against a partition, where uneven ranks count 1.
  double chunkEmphasis() const;

  std::vector<Bin> bins;
  /// One bin of each rank that has any.
  std::vector<Bin> firstBins;
  int ranks, kinds = 0;
  /// No link is better than the one, or worse than the other.
  Route best, worst;
};

} // namespace gpipe::solver
