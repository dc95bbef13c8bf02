// One of a rank's collectives with the other ranks of a group, once a step.

#pragma once

#include "core/Device.h"

#include <vector>

namespace gpipe::runtime {

class Collective {
public:
  /// `frames` are those of the last micro-batch.
  Collective(const gpipe_collective &table, char *const *frames, const gpipe_mesh &mesh, int rank,
             size_t ticket);

  void start(Device &device) const;
  void finish(Device &device) const;

private:
  gpipe_group group;
  size_t ticket;
  std::vector<Call> calls;
  /// Empty unless the accumulators travel in bfloat16.
  std::span<std::byte> accumulators, packed;
};

} // namespace gpipe::runtime
