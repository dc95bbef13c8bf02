// The processes of one host. Through a little shared memory they wake each other, since MPI can
// only be polled, and lend each other their cores.

#pragma once

#include "comm/Launcher.h"

#include <optional>
#include <sched.h>
#include <span>
#include <vector>

namespace gpipe::runtime {

class Neighbours {
public:
  /// Waits for the others.
  Neighbours(Mpi &mpi, const Mpi::Place &place);
  Neighbours(const Neighbours &) = delete;
  Neighbours &operator=(const Neighbours &) = delete;

  /// This process's share of the cores that it may use, or 0 if they are too few to go round.
  int cores() const;

  /// Those on this host, with its own.
  std::vector<int> ranks() const;

  /// Does nothing for a rank on another host.
  void wake(int rank);
  uint32_t timesWoken() const;
  /// Returns early if `timesWoken` is not `seen`, or ceases to be.
  void sleep(uint32_t seen, Seconds most);

  /// Says whether the calling thread's core is free for another process to use.
  void lendCore(bool lends);
  /// Takes a core that another process lends, until `returnCore`.
  std::optional<int> borrowCore();
  void returnCore(int core);

private:
  static constexpr int kNoCore = -1;

  /// Its numbers are read and written atomically.
  struct alignas(64) Member {
    int rank;
    cpu_set_t allowed;
    uint32_t timesWoken = 0, sleepers = 0;
    int lentCore = kNoCore, borrowedCore = kNoCore;
  };

  /// Stands in where no memory can be shared.
  Member lone;
  std::span<Member> members{&lone, 1};
  Member *own = &lone;
};

} // namespace gpipe::runtime
