// One rank's messages and collectives, on a stream of their own: through NCCL, or by copies within
// the process.

#pragma once

#include "cuda/NcclCommunicator.h"
#include "cuda/Rendezvous.h"

#include <deque>
#include <optional>

namespace gpipe::runtime::cuda {

/// One end of a message.
struct Posting {
  Message message{};
  Posting *next = nullptr;
  /// `ready` is reached when a send's data is written, or a receive's buffers are free.
  Owned<cudaEvent_t> ready = makeEvent(), done = makeEvent();
  /// The `done` of whichever end enqueued the message, once that is recorded.
  std::atomic<cudaEvent_t> completion = nullptr;
};

/// What the ranks share.
struct Network {
  Network(int ranks, int gpus, int channels);

  /// Neighbouring ranks share a GPU if there are too few.
  int gpuOf(int rank) const { return ownGpu.value_or(sharesGpus ? rank * gpus / ranks : rank); }

  int ranks, gpus, channels;
  /// Of a process with one rank.
  std::optional<int> ownGpu;
  /// Whether threads do. NCCL allows one rank of a process on a GPU, so they go without it.
  bool sharesGpus;
  /// For host memory, by rank.
  std::vector<std::shared_ptr<Communicator>> hosts;
  Watchdog watchdog;
  Rendezvous<Posting> rendezvous;
  /// Ranks that share a GPU take turns to time algorithms.
  std::mutex tuning;
};

/// Errors name `action`.
class Transfers {
public:
  Transfers(int rank, Network &network, cudaStream_t compute);

  /// These two need NCCL, as does a `post` of collectives.
  void joinGroup(gpipe_group group, int color, int position) {
    groups[group] =
        world->divide(color, position, group == GPIPE_STAGE_GROUP ? kStageChannels : kMostChannels);
  }
  Communicator *communicator() { return world.get(); }

  void reserveTickets(size_t count) { postings.resize(std::max(postings.size(), count)); }
  void post(size_t ticket, const Message &message, std::string_view action);
  void post(size_t ticket, gpipe_group group, std::span<const Call> calls, std::string_view action);
  void wait(size_t ticket, std::string_view action);
  /// Whether enqueued work can be waiting for a peer that never comes.
  bool canStall() const { return world != nullptr; }
  /// Throws if NCCL has met an error.
  void poll() const;
  bool isBusy() const { return cudaStreamQuery(stream.get()) == cudaErrorNotReady; }
  /// Closes the communicator if all is well, and otherwise aborts it and has the other ranks do so.
  void disconnect() noexcept;

private:
  /// Has `issue` put its work on the stream, between the posting's two events.
  void enqueue(Posting &posting, const std::function<void()> &issue);
  /// The groups first, and null for those that do not exist.
  std::array<NcclCommunicator *, GPIPE_GROUPS + 1> communicators() const;
  void copyBetween(const Posting &mine, const Posting &other);

  int rank;
  Network &network;
  cudaStream_t compute;
  Owned<cudaStream_t> stream = makeStream(/*urgent=*/true);
  /// By ticket.
  std::deque<Posting> postings;
  std::unique_ptr<NcclCommunicator> world;
  std::array<std::unique_ptr<NcclCommunicator>, GPIPE_GROUPS> groups;
};

} // namespace gpipe::runtime::cuda
