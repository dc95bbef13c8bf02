// One rank's NCCL communicator, and waiting without hanging.

#pragma once

#include "core/Device.h"

#include <atomic>
#include <chrono>
#include <nccl.h>

namespace gpipe::runtime::cuda {

/// Polls, since a blocking call would outlast a failed peer.
class Watchdog {
public:
  /// The time limit is `GPIPE_TIMEOUT` seconds, or ten minutes.
  Watchdog(int rank, const std::atomic<bool> &aborted);

  /// Returns once `isDone` does. Throws if another rank fails, or at the time limit.
  template <typename IsDone>
  void waitUntil(const char *what, IsDone isDone) const {
    for (auto start = std::chrono::steady_clock::now(); !isDone();)
      pause(what, std::chrono::steady_clock::now() - start);
  }

private:
  void pause(const char *what, std::chrono::duration<double> waited) const;

  int rank;
  const std::atomic<bool> &aborted;
  std::chrono::duration<double> limit;
};

/// Non-blocking, since only such a communicator can be aborted safely.
class Communicator {
public:
  Communicator(ncclUniqueId id, int rank, int ranks, const Watchdog &watchdog);
  Communicator(const Communicator &) = delete;
  Communicator &operator=(const Communicator &) = delete;
  /// Aborts, unless `close` has run.
  ~Communicator();

  /// Returns once the message is on `stream`, as one group.
  void enqueue(const Message &message, cudaStream_t stream);
  /// Throws on an asynchronous error. Returns whether NCCL has finished with the last call.
  bool poll() const;
  /// For when all messages are complete.
  void close();

private:
  ncclComm_t communicator = nullptr;
  const Watchdog &watchdog;
};

ncclUniqueId makeCommunicatorId();

} // namespace gpipe::runtime::cuda
