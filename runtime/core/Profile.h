// Adds up where a run's time went, and sets that beside the plan.

#pragma once

#include "core/Device.h"
#include "core/Program.h"

#include <array>

namespace gpipe::runtime {

/// The first step warms up, so it counts only if there is no other.
class Profile {
public:
  Profile(const gpipe_program &program, const gpipe_pipeline &pipeline, const Platform &platform);

  // Each rank calls these from its own thread.

  void noteDevice(int rank, const Device &device, size_t plannedBytes);
  void addRoutine(int rank, int routine, bool isWarm, double microseconds) {
    ranks[rank].routines[routine][isWarm].add(microseconds);
  }
  void addFragment(int rank, int fragment, bool isWarm, Interval interval) {
    ranks[rank].fragments[fragment][isWarm].add(interval.microseconds());
  }

  void addStep(Interval interval) { steps[steps[0].calls > 0].add(interval.microseconds()); }

  /// These two hand another process's tallies to the leader.
  std::string packRank(int rank) const;
  void unpackRank(int rank, std::string_view packed);

  // These show the first replica.

  std::string formatJson() const;
  std::string formatTable() const;

private:
  struct Tally {
    int64_t calls = 0;
    double microseconds = 0;

    void add(double more) { *this = {calls + 1, microseconds + more}; }
    double mean() const { return calls == 0 ? 0 : microseconds / static_cast<double>(calls); }
  };
  /// Of the first step, and of the others.
  using Tallies = std::array<Tally, 2>;

  struct RankTallies {
    std::vector<Tallies> routines, fragments;
    std::string device;
    size_t allocatedBytes = 0, plannedBytes = 0;
  };

  const RankTallies &talliesOf(int stage) const { return ranks[rankAt(pipeline.mesh, {stage, 0})]; }
  const Tally &counted(const Tallies &tallies) const { return tallies[steps[1].calls > 0]; }

  const gpipe_program &program;
  const gpipe_pipeline &pipeline;
  const Platform &platform;
  std::vector<RankTallies> ranks;
  Tallies steps;
};

} // namespace gpipe::runtime
