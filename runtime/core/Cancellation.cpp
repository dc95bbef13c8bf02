#include "core/Cancellation.h"

#include "comm/Processes.h"

#include <csignal>
#include <ctime>

namespace gpipe::runtime {

static std::atomic<int> ownSignal = 0, agreedSignal = 0;

static int pendingSignal() { return Processes::current() ? agreedSignal : ownSignal; }

int signalOfThisProcess() { return ownSignal; }
void agreeOnSignal(int signal) { agreedSignal = signal; }

/// A second Ctrl-C or SIGTERM ends the process at once. But `timeout` sends its one signal twice:
/// to the process, and then to its group.
static void noteSignal(int signal) {
  constexpr int64_t kEchoMs = 200;
  static constinit std::atomic<int64_t> firstMs = 0;
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC, &now);
  int64_t ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000, first = 0;
  if ((signal == SIGINT || signal == SIGTERM) && !firstMs.compare_exchange_strong(first, ms) &&
      ms - first > kEchoMs) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
  ownSignal = signal;
}

void deferSignals() {
  struct sigaction action{};
  action.sa_handler = noteSignal;
  action.sa_flags = SA_RESTART;
  for (int signal : {SIGINT, SIGTERM})
    sigaction(signal, &action, nullptr);
  // A closed terminal sends the first, and batch systems the others before they kill a job. They
  // stay as `nohup` or a library has left them.
  for (int signal : {SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU})
    if (struct sigaction before{};
        sigaction(signal, nullptr, &before) == 0 && before.sa_handler == SIG_DFL)
      sigaction(signal, &action, nullptr);
}

void stopIfInterrupted() {
  if (pendingSignal() != 0)
    throw Interrupted{pendingSignal()};
}

void Cancellation::arm(bool keepsWeights) {
  keeps = keepsWeights;
  state = State::Armed;
}

void Cancellation::disarm() {
  hasStopped = state.exchange(State::Disarmed) == State::Requested;
  if (hasStopped)
    throw Interrupted{pendingSignal()};
}

void Cancellation::leaveArmedFor(State next) {
  State armed = State::Armed;
  state.compare_exchange_strong(armed, next);
}

bool Cancellation::isRequested() {
  if (pendingSignal() != 0)
    leaveArmedFor(State::Requested);
  return state == State::Requested;
}

void Cancellation::check() {
  if (isRequested() && (unwinds || !keeps))
    throw Aborted();
}

bool Cancellation::beginUpdate() {
  if (keeps && !isRequested())
    leaveArmedFor(State::Disarmed);
  return !isRequested();
}

} // namespace gpipe::runtime
