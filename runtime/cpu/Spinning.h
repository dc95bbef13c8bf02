// Stops OpenMP's threads from spinning while other programs need their cores.

#pragma once

#include <chrono>
#include <thread>

namespace gpipe::runtime::cpu {

/// An OpenMP thread spins for milliseconds before it sleeps. That is fastest on cores of its own,
/// but on shared ones it spins on the very core that the thread it waits for needs. No call changes
/// the policy. But GNU's and LLVM's runtimes both stop spinning once they have more threads than
/// the host has cores, so this gives them an idle team for as long as its own waits for cores.
class SpinLimiter {
public:
  /// For the leader of a team, between parallel regions. It is cheap.
  void check() {
    if (Clock::time_point now = Clock::now(); now >= nextLook)
      look(now);
  }

private:
  using Clock = std::chrono::steady_clock;

  void look(Clock::time_point now);

  Clock::time_point lastLook, nextLook;
  /// Looks in a row that found the cores shared.
  unsigned strikes = 0;
  std::jthread idleTeam;
};

} // namespace gpipe::runtime::cpu
