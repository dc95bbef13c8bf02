// Stands in for MPI under torchrun. This matches messages with receives, and threads of the Python
// package carry them over `torch.distributed`.

#pragma once

#include "mpi/Mpi.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>

namespace gpipe::runtime {

class RelayedMpi final : public Mpi {
public:
  struct Outgoing {
    int peer, tag;
    std::span<const char> bytes;
    /// Without one, nothing waits for it.
    std::optional<uint64_t> ticket;
  };

  /// A process has at most one, which lasts as long as it does. `shared` is this host's, and zero.
  static void open(const Place &place, std::span<std::byte> shared);
  static RelayedMpi *current();

  // For the carrier's threads.

  /// Waits for a message, whose bytes stay until `noteSent`. After `leave` there is none.
  std::optional<Outgoing> nextToSend();
  void noteSent(bool hasFailed);
  void deliver(int peer, int tag, std::span<const char> bytes);
  /// Waits until no process needs this one.
  void leave();

  const Place place;

private:
  struct Receive {
    uint64_t ticket;
    int peer;
    std::span<char> room;
  };

  struct Arrival {
    int peer;
    std::string bytes;
  };

  RelayedMpi(const Place &place, std::span<std::byte> shared) : place(place), shared(shared) {}

  const char *start(Place &own, unsigned seconds, void (*beforeEnd)(void *),
                    void *argument) override;
  void *share(const void *own, size_t bytes) override;
  void post(uint64_t ticket, bool sends, void *buffer, int bytes, int peer, int tag) override;
  void postMaximum(uint64_t ticket, int *value) override;
  void cancel(uint64_t ticket) override;
  bool poll(Completion &completion) override;
  bool probe(int tag, int &peer, int &bytes) override;
  void abort(int status) override;
  void release() override { onEnd = {}; }

  // These need the lock.

  void arrive(int peer, int tag, std::span<const char> bytes);
  void fill(const Receive &receive, std::span<const char> bytes);
  void finishMaximum();

  std::span<std::byte> shared;
  std::pair<void (*)(void *), void *> onEnd;

  std::mutex mutex;
  std::condition_variable hasWork;
  bool hasLeft = false;
  std::deque<Outgoing> outgoing;
  /// By tag. Of a receive and an arrival that match, only the earlier is ever here.
  std::map<int, std::deque<Receive>> receives;
  std::map<int, std::deque<Arrival>> arrivals;
  std::deque<Completion> completed;
  /// The one that is under way, and this process's value for each so far.
  std::optional<std::pair<uint64_t, int *>> maximum;
  std::deque<int> offered;
};

} // namespace gpipe::runtime
