#include "formats/Cleanup.h"

#include <atomic>
#include <csignal>
#include <ranges>
#include <semaphore.h>
#include <thread>
#include <vector>

namespace gpipe {
namespace {

struct Cleanups {
  std::recursive_mutex mutex;
  std::vector<const Cleanup *> list;
  sem_t signalled{};
  std::atomic<int> signal = 0;
};

/// It outlives `main`, as its thread does.
Cleanups *all = nullptr;

void noteSignal(int signal) {
  all->signal = signal;
  ::sem_post(&all->signalled);
}

void awaitSignal() {
  while (::sem_wait(&all->signalled) != 0)
    continue;
  all->mutex.lock();
  for (const Cleanup *cleanup : std::views::reverse(all->list))
    cleanup->action();
  std::signal(all->signal, SIG_DFL);
  std::raise(all->signal);
}

} // namespace

void cleanUpOnSignals() {
  all = new Cleanups;
  ::sem_init(&all->signalled, 0, 0);
  std::thread(awaitSignal).detach();
  for (int signal : {SIGINT, SIGTERM, SIGHUP})
    if (std::signal(signal, noteSignal) == SIG_IGN && signal == SIGHUP)
      std::signal(signal, SIG_IGN); // As `nohup` left it.
}

std::unique_lock<std::recursive_mutex> holdBackCleanup() {
  return all ? std::unique_lock(all->mutex) : std::unique_lock<std::recursive_mutex>();
}

Cleanup::Cleanup(std::function<void()> action) : action(std::move(action)) {
  if (std::unique_lock held = holdBackCleanup())
    all->list.push_back(this);
}

Cleanup::~Cleanup() {
  if (std::unique_lock held = holdBackCleanup())
    std::erase(all->list, this);
}

void TemporaryPath::remove() const {
  // After a signal, the main thread may still be adding files to a folder.
  std::error_code error;
  do
    fs::remove_all(path, error);
  while (error == std::errc::directory_not_empty && all && all->signal != 0);
}

} // namespace gpipe
