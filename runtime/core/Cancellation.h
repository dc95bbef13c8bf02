// Stops all ranks in the middle of a step: after an error, Ctrl-C or SIGTERM.

#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace gpipe::runtime {

/// Thrown once the ranks have stopped for a signal.
struct Interrupted {
  int signal;
  /// What was saved, for the one message.
  std::string note;
};

/// From now on, the signals that ask a process to end wait for a `Cancellation` or for
/// `stopIfInterrupted`.
void deferSignals();
void stopIfInterrupted();

/// Among several processes, a signal has no effect until all have agreed on it, between steps.
int signalOfThisProcess();
void agreeOnSignal(int signal);

/// All ranks share one, and agree through it on whether a step is abandoned or finished.
class Cancellation {
public:
  /// `unwinds` is for devices that can still be read after their ranks were aborted.
  explicit Cancellation(bool unwinds) : unwinds(unwinds) {}

  // These two are for when the ranks are idle.

  /// Lets a signal cancel the step. With `keepsWeights` it cannot once an update has begun, so that
  /// the weights are always those of a whole step.
  void arm(bool keepsWeights);
  /// Throws `Interrupted` if the step was cancelled.
  void disarm();

  /// For a rank that has failed.
  void request() { state = State::Requested; }
  bool isRequested();
  /// Whether it has ever been, even if it is disarmed now.
  bool wasRequested() const { return hasStopped || state == State::Requested; }
  /// Throws `Aborted` if the step is cancelled, unless the ranks must coast: skip their runs, but
  /// keep up their transfers, so that their devices come to rest.
  void check();
  /// Returns false if the step is abandoned instead.
  bool beginUpdate();
  bool keepsWeights() const { return keeps; }

private:
  enum class State : uint8_t { Disarmed, Armed, Requested };

  void leaveArmedFor(State next);

  std::atomic<State> state = State::Disarmed;
  bool unwinds, keeps = false, hasStopped = false;
};

} // namespace gpipe::runtime
