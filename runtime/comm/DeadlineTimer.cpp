#include "comm/DeadlineTimer.h"

#include <utility>

namespace gpipe::runtime {

void DeadlineTimer::start(Seconds limit, std::function<void()> action) {
  std::scoped_lock lock(mutex);
  left = limit;
  pending = std::move(action);
}

void DeadlineTimer::watch(const std::stop_token &stop) {
  using namespace std::chrono_literals;
  std::unique_lock lock(mutex);
  for (auto previous = std::chrono::steady_clock::now(); !stop.stop_requested();) {
    stopped.wait_for(lock, stop, 50ms, [] { return false; });
    // A longer gap means that the whole job was suspended, or that the host is overloaded.
    auto now = std::chrono::steady_clock::now();
    left -= std::min<Seconds>(now - std::exchange(previous, now), 100ms);
    if (!pending || left > 0s)
      continue;
    std::function<void()> action = std::exchange(pending, nullptr);
    lock.unlock();
    action();
    lock.lock();
  }
}

} // namespace gpipe::runtime
