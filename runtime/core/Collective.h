// One of a rank's collectives with the other ranks on an axis.

#pragma once

#include "core/Device.h"

#include <vector>

namespace gpipe::runtime {

class Collective {
public:
  /// `frames` are those of the last micro-batch, and `position` is the rank's on the axis.
  Collective(const gpipe_collective &table, char *const *frames, int position, size_t ticket);

  void start(Device &device) const;
  void finish(Device &device) const;

private:
  gpipe_axis axis;
  size_t ticket;
  std::vector<Call> calls;
  /// Empty unless the accumulators travel in bfloat16.
  std::span<std::byte> accumulators, packed;
};

} // namespace gpipe::runtime
