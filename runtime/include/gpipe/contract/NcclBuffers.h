// The GPU memory that NCCL takes for itself. The planner leaves it free, and the runtime keeps NCCL
// within it.

#pragma once

#include <cstdint>

namespace gpipe::runtime {

/// NCCL connects two ranks through channels, each with buffers at both ends. It takes this many
/// over NVSwitch, and is allowed no more.
inline constexpr int kMostChannels = 32;

/// A stage's communicator carries only sums of the small tensors that all its ranks hold.
inline constexpr int kStageChannels = 4;

/// Of one channel, in a rank that sends, receives, or does both. Which end holds the largest buffer
/// depends on the link, so the first two add up to more than the third.
inline constexpr int64_t kSendingBytes = int64_t{6} << 20U, kReceivingBytes = int64_t{10} << 20U,
                         kChannelBytes = int64_t{12} << 20U;

/// One communicator may take the buffers for this many peers. Those of the replicas' ring, tree and
/// in-switch reduction come to about as much.
inline constexpr int kPeersAtFullWidth = 3;
inline constexpr int64_t kCommunicatorBytes = kChannelBytes * kMostChannels * kPeersAtFullWidth;

} // namespace gpipe::runtime
