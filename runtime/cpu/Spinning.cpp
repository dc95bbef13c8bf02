#include "cpu/Spinning.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <utility>

namespace gpipe::runtime::cpu {

/// The longest that a thread of the team has been ready without a core, since the last call.
static std::chrono::nanoseconds longestWait() {
  int64_t longest = 0;
#pragma omp parallel reduction(max : longest)
  {
    thread_local int64_t before = INT64_MAX;
    int64_t ran = 0, waited = 0;
    std::ifstream("/proc/thread-self/schedstat") >> ran >> waited;
    longest = waited - std::exchange(before, waited);
  }
  return std::chrono::nanoseconds(longest);
}

static void keepIdleTeam(const std::stop_token &stop) {
  std::atomic<int> members = 0;
#pragma omp parallel num_threads(std::thread::hardware_concurrency() + 1)
  ++members; // An empty region would be optimised away.
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait(lock, stop, [] { return false; });
}

void SpinLimiter::look(Clock::time_point now) {
  constexpr std::chrono::milliseconds kWindow(20);
  constexpr unsigned kMostDoublings = 8;
  bool hasWaited = 4 * longestWait() > now - std::exchange(lastLook, now);
  nextLook = now + kWindow;
  // A sleeping thread waits for its core whenever it is woken, so only spinning ones can tell.
  if (idleTeam.joinable()) {
    idleTeam = {};
    return;
  }
  strikes = hasWaited ? strikes + 1 : 0;
  if (strikes < 2)
    return;
  idleTeam = std::jthread(keepIdleTeam);
  nextLook = now + kWindow * (1U << std::min(strikes, kMostDoublings));
}

} // namespace gpipe::runtime::cpu
