// How the blocks of Hopper's attention share a pass. A warpgroup owns a tile of 64 queries of one
// head, or for their gradients of 64 keys, and the tiles of the other side stream past it. An item
// is some neighbouring own tiles, which read the same stream.

#pragma once

#include "cuda/attention/Staging.h"
#include "cuda/attention/Tiled.h"
#include "cuda/attention/Warpgroup.cuh"

namespace gpipe::runtime::cuda::hopper {

using namespace warpgroup;
using gpipe::cuda::maximum;
using gpipe::cuda::minimum;

/// A tensor of 16-bit elements. A packed one has no stride between samples.
struct Operand {
  __device__ __forceinline__ uint16_t *at(int sample, int row, int head) const {
    return data + sample * sampleStride + gpipe_int{row} * rowStride + head * headStride;
  }

  uint16_t *data;
  gpipe_int sampleStride, headStride;
  int rowStride, depth;
};

struct Tensors {
  Operand own[3], streamed[2], results[2];
};

/// The one parameter of each kernel.
struct Arguments : Tensors {
  /// The kernels take the samples that are `staged`, or without a mask all.
  TiledArguments pass;
  /// The query heads of each key head.
  int group;
  /// How far an own position sees before and after itself.
  int before, after;
  int turns;
};

/// The warpgroups of a block that own tiles.
inline constexpr int kOwners = 2;

/// What one owner does in an item. A spare one has no rows.
struct Task {
  int sample, head, row, position, rows;
  /// Its rows that the mask leaves.
  Range shown;
  /// The stream goes round once for each head that shares the own one.
  int firstStreamedHead;
  gpipe_span streamed;
  /// What this owner sees, and what some owner of the item does.
  Range seen, stream;
};

/// Under a causal mask a turn is an early item and a late one, which makes all turns equally long.
__host__ __device__ inline int turnsFor(const gpipe_attention &a, int items) {
  return a.ahead == 0 ? (items + 1) / 2 : items;
}

/// For one head of keys. Heads that share it come together, since they also have equal work.
__host__ __device__ inline int itemsFor(int positions, int ownHeads) {
  return ((positions + kSide - 1) / kSide * ownHeads + kOwners - 1) / kOwners;
}

/// Each sample has a number for the turns that it has at its full length.
__host__ __device__ inline int turnsOfSample(const gpipe_attention &a, bool byKey, int group) {
  int items = itemsFor(static_cast<int>(byKey ? a.keys : a.queries), byKey ? 1 : group);
  return turnsFor(a, items) * static_cast<int>(a.key_heads);
}

/// It leaves `stream` unset.
template <bool ByKey>
__device__ __forceinline__ Task findTask(const Arguments &x, int turn, bool isLate, int owner) {
  const gpipe_attention &a = x.pass.attention;
  int inSample = turnsOfSample(a, ByKey, x.group), sample = turn / inSample;
  if (sample >= a.samples)
    return {};
  gpipe_span queries = SampleRows(x.pass.buffers.querySpans, a.queries, sample).span,
             keys = SampleRows(x.pass.buffers.keySpans, a.keys, sample).span, shown = keys;
  if (x.pass.staged) {
    StagedSample staged = x.pass.staged[sample];
    shown = {keys.row + staged.firstKey - keys.first, staged.firstKey, staged.keys};
  }
  gpipe_span own = ByKey ? keys : queries, streamed = ByKey ? queries : shown;
  if (own.count == 0 || (x.pass.staged && shown.count == 0))
    return {};

  int ownHeads = ByKey ? 1 : x.group, items = itemsFor(own.count, ownHeads);
  int keyHead = turn % inSample / turnsFor(a, items), early = turn % inSample % turnsFor(a, items);
  int item = isLate ? items - 1 - early : early;
  if (keyHead >= a.key_heads || (isLate && item == early))
    return {};
  int unit = item * kOwners + owner, offset = unit / ownHeads * kSide;
  int position = own.first + offset, rows = minimum(own.count - offset, kSide);
  Range left{shown.first - position, shown.first + shown.count - position};
  int first = maximum(position - x.before - streamed.first, 0),
      end = minimum(position + rows + x.after - streamed.first, streamed.count);
  bool seesAny = rows > 0 && first < end && (!ByKey || (left.first < rows && left.end > 0));
  return {sample,
          keyHead * ownHeads + unit % ownHeads,
          own.row + offset,
          position,
          rows,
          left,
          ByKey ? keyHead * x.group : keyHead,
          streamed,
          seesAny ? Range{first / kSide, (end - 1) / kSide + 1} : Range{}};
}

/// Finding a task is a long chain of divisions, so each lane of a warp finds another, ahead of its
/// time. This gives the values of one of those.
class Item {
public:
  __device__ __forceinline__ Item(const Task &found, int firstLane)
      : found(found), firstLane(firstLane) {}

  __device__ __forceinline__ int get(int Task::*member, int owner = 0) const {
    return fetch(found.*member, owner);
  }
  __device__ __forceinline__ Range get(Range Task::*member, int owner = 0) const {
    return {fetch((found.*member).first, owner), fetch((found.*member).end, owner)};
  }
  __device__ __forceinline__ int get(int gpipe_span::*ofStreamed) const {
    return fetch(found.streamed.*ofStreamed, 0);
  }

private:
  __device__ __forceinline__ int fetch(int value, int owner) const {
    return __shfl_sync(kWholeWarp, value, firstLane + owner);
  }

  const Task &found;
  int firstLane;
};

/// The blocks take turns, head by head, so that they read the same streams from the cache.
template <bool ByKey, typename Visit>
__device__ __forceinline__ void forEachItem(const Arguments &x, Visit visit) {
  const gpipe_attention &a = x.pass.attention;
  int inTurn = a.ahead == 0 ? 2 : 1, blocks = static_cast<int>(gridDim.x);
#pragma unroll 1
  for (auto turn = static_cast<int>(blockIdx.x); turn < x.turns;
       turn += kWarpThreads / kOwners / inTurn * blocks) {
    int ahead = lane() / kOwners;
    Task task =
        findTask<ByKey>(x, turn + ahead / inTurn * blocks, ahead % inTurn != 0, lane() % kOwners);
    task.stream.end = gpipe::cuda::reduceRow<kOwners, int, maximum>(task.seen.end);
    task.stream.first = gpipe::cuda::reduceRow<kOwners, int, minimum>(
        task.seen.end > 0 ? task.seen.first : task.stream.end);
#pragma unroll 1
    for (unsigned live = __ballot_sync(kWholeWarp, lane() % kOwners == 0 && task.rows > 0);
         live != 0; live &= live - 1)
      visit(Item(task, __ffs(static_cast<int>(live)) - 1));
  }
}

} // namespace gpipe::runtime::cuda::hopper
