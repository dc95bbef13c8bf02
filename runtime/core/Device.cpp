#include "core/Device.h"

#include "core/Program.h"

#include <bit>
#include <map>

namespace gpipe::runtime {

static int64_t bytesOfOneChannel(const Pipelines &pipelines, int stage) {
  std::map<int, std::pair<bool, bool>> directions;
  for (const gpipe_pipeline *pipeline : pipelines)
    for (const gpipe_transfer &transfer : items(pipeline->ranks.items[stage].transfers))
      (transfer.sends ? directions[transfer.peer].first : directions[transfer.peer].second) = true;
  int64_t bytes = 0;
  for (auto [peer, used] : directions)
    bytes += std::min(used.first * kSendingBytes + used.second * kReceivingBytes, kChannelBytes);
  return bytes;
}

std::unique_ptr<Platform> openPlatform(const Pipelines &pipelines, PlatformOptions options) {
  int64_t most = 1;
  for (int stage = 0; stage < pipelines.front()->ranks.count; ++stage)
    most = std::max(most, bytesOfOneChannel(pipelines, stage));
  // NCCL would round any other number up.
  options.channels = static_cast<int>(
      std::bit_floor(std::clamp<uint64_t>(kCommunicatorBytes / most, 1, kMostChannels)));
  return openPlatform(worldSize(*pipelines.front()), options);
}

} // namespace gpipe::runtime
