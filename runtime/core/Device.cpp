#include "core/Device.h"

#include "core/Program.h"

#include <bit>
#include <map>

namespace gpipe::runtime {

static int64_t bytesOfOneChannel(const gpipe_rank &rank) {
  std::map<int, std::pair<bool, bool>> directions;
  for (const gpipe_transfer &transfer : items(rank.transfers))
    (transfer.sends ? directions[transfer.peer].first : directions[transfer.peer].second) = true;
  int64_t bytes = 0;
  for (auto [peer, used] : directions)
    bytes += std::min(used.first * kSendingBytes + used.second * kReceivingBytes, kChannelBytes);
  return bytes;
}

std::unique_ptr<Platform> openPlatform(const gpipe_pipeline &pipeline, PlatformOptions options) {
  int64_t most = 1;
  for (const gpipe_rank &rank : items(pipeline.ranks))
    most = std::max(most, bytesOfOneChannel(rank));
  // NCCL would round any other number up.
  options.channels = static_cast<int>(
      std::bit_floor(std::clamp<uint64_t>(kCommunicatorBytes / most, 1, kMostChannels)));
  return openPlatform(worldSize(pipeline), options);
}

} // namespace gpipe::runtime
