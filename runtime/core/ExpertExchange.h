// Sends rows to the ranks that have their experts, and brings the results back.

#pragma once

#include "core/CollectiveQueue.h"

namespace gpipe::runtime {

/// NCCL wants a message's size on the host, so an exchange starts by waiting for the device. All
/// ranks then take the same number of rounds, and in each an equal part of every pair's rows.
class ExpertExchange {
public:
  ExpertExchange(Device &device, Platform &platform, CollectiveQueue &collectives)
      : device(device), platform(platform), collectives(collectives),
        ranks(collectives.ranksIn(GPIPE_EXPERT_GROUP)),
        position(collectives.positionIn(GPIPE_EXPERT_GROUP)) {}

  /// Before the first step.
  void reserve(const gpipe_loop &loop);

  /// For the first `rows` of the loop's buffers. `compute` gets the extent of what has arrived.
  void run(const gpipe_loop &loop, void *const *buffers, gpipe_int rows, std::byte *scratch,
           const std::function<void(gpipe_int)> &compute);

private:
  /// Rows that go to one peer, and those that come from it.
  struct Traffic {
    gpipe_int firstSent, sent, firstReceived, received;
  };

  /// `onDevice` has room for three numbers for each rank. Returns the most that any receives.
  gpipe_int count(const gpipe_loop &loop, const void *experts, gpipe_int rows, int64_t *onDevice);
  void move(const gpipe_loop &loop, std::span<const Traffic> round, bool returns,
            void *const *buffers, std::byte *scratch);

  Device &device;
  Platform &platform;
  CollectiveQueue &collectives;
  int ranks, position;
  Memory staging;
  size_t stagingCount = 0;
  /// By peer, over all rounds.
  std::vector<Traffic> traffic;
};

} // namespace gpipe::runtime
