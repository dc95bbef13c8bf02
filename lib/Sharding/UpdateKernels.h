// The forms of kernel that can update a shard of a weight just as they would the whole.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

/// A shard is a whole number of these rows, so that it is aligned in any type.
inline constexpr int64_t kShardRow = 128;

/// What each replica holds of a tensor. One with less than a row for each stays whole.
inline int64_t shardElementsOf(int64_t elements, int replicas) {
  if (replicas == 1 || elements < kShardRow * replicas)
    return elements;
  return llvm::divideCeilSigned(elements, kShardRow * replicas) * kShardRow;
}

enum class UpdateForm : uint8_t {
  /// It goes over the weight's elements in order, each on its own. It may also write the sums of
  /// rows.
  Elementwise,
  /// It adds up such sums of rows, and goes on with scalars.
  Total,
  Other
};

UpdateForm formOfUpdate(pipe::KernelOp kernel, int64_t weightElements);

/// A copy of `kernel`, with its name and in no module, for a shard of this size.
pipe::KernelOp shrinkToShard(pipe::KernelOp kernel, UpdateForm form, int64_t shardElements);

} // namespace gpipe
