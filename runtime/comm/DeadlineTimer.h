// A time limit that holds even if every other thread is stuck.

#pragma once

#include "comm/Launcher.h"

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace gpipe::runtime {

class DeadlineTimer {
public:
  DeadlineTimer() : thread(std::bind_front(&DeadlineTimer::watch, this)) {}

  /// Calls `action` on the timer's own thread after `limit`, unless it is restarted or cancelled
  /// before. Time in which this process is stopped does not count.
  void start(Seconds limit, std::function<void()> action);
  void cancel() { start({}, nullptr); }

private:
  void watch(const std::stop_token &stop);

  std::mutex mutex;
  std::condition_variable_any stopped;
  Seconds left{};
  std::function<void()> pending;
  std::jthread thread;
};

} // namespace gpipe::runtime
