// Which outputs wait in a GPU's memory for their way to the host.

#pragma once

#include <cstdint>

namespace gpipe {

/// Of one micro-batch. A smaller one is not worth a stream of its own, and a larger one not the
/// room for a second copy.
constexpr bool stagesOutput(int64_t bytes, bool hasBatchAxis) {
  return hasBatchAxis && bytes > (int64_t{64} << 10U) && bytes <= (int64_t{256} << 20U);
}

} // namespace gpipe
