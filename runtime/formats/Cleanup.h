// Lets a tool end at once on a signal, and leave no partial file and no running child.

#pragma once

#include <filesystem>
#include <functional>
#include <mutex>

namespace gpipe {

namespace fs = std::filesystem;

/// From now on Ctrl-C, SIGTERM and SIGHUP run every `Cleanup`, the newest first, on a thread of
/// their own, and then end the process.
void cleanUpOnSignals();

/// Without `cleanUpOnSignals`, it does nothing.
class Cleanup {
public:
  explicit Cleanup(std::function<void()> action);
  Cleanup(const Cleanup &) = delete;
  Cleanup &operator=(const Cleanup &) = delete;
  ~Cleanup();

  const std::function<void()> action;
};

/// No cleanup starts while the result is held. If one has started, this never returns.
std::unique_lock<std::recursive_mutex> holdBackCleanup();

template <typename Action>
auto uninterrupted(Action action) {
  std::unique_lock held = holdBackCleanup();
  return action();
}

/// Whatever has this name is removed when it goes out of scope, or on a signal.
class TemporaryPath {
public:
  explicit TemporaryPath(fs::path path) : path(std::move(path)) {}
  ~TemporaryPath() { cleanup.action(); }

  const fs::path path;

private:
  void remove() const;

  Cleanup cleanup{[this] { remove(); }};
};

} // namespace gpipe
