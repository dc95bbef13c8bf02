#include "formats/Adapters.h"

#include "formats/Checksum.h"
#include "formats/Pages.h"
#include "gpipe/contract/Quantized.h"

#include <algorithm>

namespace gpipe {

/// What `RunState::frozenChecksum` is of.
static uint32_t checksumOfStarts(const ArrayFile &adapters, const ReadBase &read) {
  constexpr size_t kStart = 4096;
  uint32_t checksum = 0;
  for (const std::string &name : adapters.names())
    if (name.ends_with(kAdapterA)) {
      Bytes bytes = read(name.substr(0, name.rfind(kAdapterA)));
      checksum = extendChecksum(checksum, bytes.span.first(std::min(bytes.size(), kStart)));
      releasePages(bytes);
    }
  return checksum;
}

std::string describeOtherBase(const Checkpoint &checkpoint, bool sameGraph, const ReadBase &read) {
  if (checkpoint.frozenChecksum &&
      checkpoint.frozenChecksum != checksumOfStarts(checkpoint.weights, read))
    return "an adapted tensor differs";
  for (const auto &[name, then] : checkpoint.base) {
    std::optional<PartName> part = PartName::parse(name);
    bool isAdapted = checkpoint.weights.contains((part ? part->weight : name) + kAdapterA);
    if (!isAdapted && !sameGraph)
      continue;
    // A table that follows the length of the sequences has another size at another length.
    Bytes now = read(name);
    if (now.size() == then.bytes ? checksumOf(now) != then.checksum : isAdapted)
      return concat("tensor ", quote(name), " differs");
  }
  return "";
}

} // namespace gpipe
