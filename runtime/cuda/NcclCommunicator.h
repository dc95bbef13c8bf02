// A communicator for GPU memory.

#pragma once

#include "cuda/Nccl.h"
#include "cuda/Streams.h"
#include "cuda/Watchdog.h"

#include "gpipe/contract.h"
#include <utility>

namespace gpipe::runtime::cuda {

/// Non-blocking, since only such a communicator can be aborted safely. Those that are split from it
/// share its stream, which gives all of a GPU's calls one order.
class NcclCommunicator final : public Communicator {
public:
  /// Whose it is.
  struct Owner {
    /// For errors.
    int worldRank;
    Watchdog &watchdog;
    Owned<cudaStream_t> stream;
  };

  /// Among the ranks of `bootstrap`, which carries NCCL's identifier. All call this at once.
  NcclCommunicator(std::shared_ptr<Communicator> bootstrap, Owner owner, int channels);
  ~NcclCommunicator() override { abortCommunicators({release()}); }

  std::unique_ptr<Request> start(std::span<const Call> group) override;
  std::unique_ptr<Communicator> split(int color, int key) override {
    return divide(color, key, kMostChannels);
  }
  void abort() override;

  std::unique_ptr<NcclCommunicator> divide(int color, int key, int channels);
  /// Returns once the group is on the stream. Errors name `action`.
  void enqueue(std::span<const Call> group, std::string_view action);
  /// Throws on an asynchronous error. Returns whether NCCL has finished with the last call.
  bool poll() const;
  /// For when all calls are complete.
  void close();
  /// For the caller to abort. Null once it is closed.
  ncclComm_t release() { return std::exchange(handle, nullptr); }

private:
  class Enqueued;

  void add(const Call &call);
  void settle(std::string_view action) const;

  std::shared_ptr<Communicator> bootstrap;
  Owner owner;
  /// A barrier is an all-reduce of this byte.
  std::shared_ptr<void> token;
  ncclComm_t handle = nullptr;
};

} // namespace gpipe::runtime::cuda
