// How tiles reach the owners in Hopper's attention. One more warpgroup copies them into a ring of
// stages in shared memory, ahead of the owners and on into the next item.

#pragma once

#include "cuda/attention/HopperItems.cuh"

namespace gpipe::cuda {
extern __shared__ float4 dynamicShared[];
} // namespace gpipe::cuda

namespace gpipe::runtime::cuda::hopper {

/// What the copier hands to the owners, and they hand back.
struct Handover {
  __device__ __forceinline__ void start() {
    full.start(kThreads);
    empty.start(kOwners * kThreads / kWarpThreads);
  }
  __device__ __forceinline__ void release() {
    __syncwarp();
    if (lane() == 0)
      empty.arrive();
  }

  Barrier full, empty;
};

/// A place in a ring, and whether it has gone round an odd number of times.
template <int Stages>
struct Cursor {
  __device__ __forceinline__ void advance() {
    if (++stage == Stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  int stage = 0, parity = 0;
};

/// A tile is `Panels` wide. An owner has `OwnTensors`, and a stage a tile of each of two tensors.
template <int Panels, int OwnTensors, bool ByKey>
struct Ring {
  using Tile = Panel[Panels];
  static constexpr bool kByKey = ByKey;
  static constexpr int kAlignment = 1024;
  static constexpr size_t kRoom = (225 << 10) - kOwners * OwnTensors * sizeof(Tile);
  static constexpr int kStages =
      std::min<int>(kRoom / (2 * (sizeof(Tile) + ByKey * kSide * sizeof(float))), 6);

  __device__ __forceinline__ static Ring &start() {
    auto *memory = reinterpret_cast<char *>(gpipe::cuda::dynamicShared);
    auto &ring = *reinterpret_cast<Ring *>(memory + -addressOf(memory) % kAlignment);
    if (threadIdx.x == 0) {
      ring.ownHandover.start();
      for (Handover &handover : ring.handovers)
        handover.start();
    }
    __syncthreads();
    return ring;
  }

  /// The copier's whole work.
  __device__ __forceinline__ void fill(const Arguments &x) {
    Cursor<1> ownPlace;
    Cursor<kStages> place;
    forEachItem<ByKey>(x, [&](const Item &item) {
      int sample = item.get(&Task::sample);
      ownHandover.empty.await(ownPlace.parity ^ 1);
#pragma unroll 1
      for (int owner = 0; owner < kOwners; ++owner) {
        int row = item.get(&Task::row, owner), head = item.get(&Task::head, owner),
            rows = item.get(&Task::rows, owner);
#pragma unroll 1
        for (int i = 0; i < OwnTensors; ++i)
          copy(own[owner][i], x.own[i], x.own[i].at(sample, row, head), rows);
      }
      ownHandover.full.arriveAfterCopies();
      ownPlace.advance();
#pragma unroll 1
      for (int head = 0; head < (ByKey ? x.group : 1); ++head)
        stream(x, item, item.get(&Task::firstStreamedHead) + head, place);
    });
    awaitCopies();
  }

  Tile own[kOwners][OwnTensors], streamed[kStages][2];
  /// Beside streamed queries: their logarithms of sums, and their row products.
  float rowValues[ByKey ? kStages : 1][2][kSide];
  Handover ownHandover, handovers[kStages];

private:
  __device__ __forceinline__ void stream(const Arguments &x, const Item &item, int head,
                                         Cursor<kStages> &place) {
    Range steps = item.get(&Task::stream);
    int sample = item.get(&Task::sample), skipped = steps.first * kSide;
    int row = item.get(&gpipe_span::row) + skipped, rows = item.get(&gpipe_span::count) - skipped;
    const uint16_t *from[]{x.streamed[0].at(sample, row, head),
                           x.streamed[1].at(sample, row, head)};
    auto query = static_cast<int>(freshThread() % kSide),
         which = static_cast<int>(freshThread() / kSide);
    const float *value = nullptr;
    if constexpr (ByKey) {
      gpipe_int index = placeOfRow(x.pass.attention, sample, head,
                                   item.get(&gpipe_span::first) + skipped + query);
      value = which == 0 ? x.pass.buffers.statistics + 2 * index : x.pass.workspace + index;
    }
#pragma unroll 1
    for (int left = steps.end - steps.first; left > 0; --left, rows -= kSide) {
      handovers[place.stage].empty.await(place.parity ^ 1);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy(streamed[place.stage][i], x.streamed[i], from[i], rows);
        from[i] += kSide * x.streamed[i].rowStride;
      }
      if constexpr (ByKey) {
        copyAsync(rowValues[place.stage][which][query], value, query < rows);
        value += which == 0 ? 2 * kSide : kSide;
      }
      handovers[place.stage].full.arriveAfterCopies();
      place.advance();
    }
  }

  /// Fills up with zeros, so that no other sample's NaN can get in.
  __device__ __forceinline__ static void copy(Tile &to, const Operand &tensor,
                                              const uint16_t *corner, int rows) {
    constexpr int kRowsAtOnce = kThreads / 8;
    unsigned thread = freshThread(), eighth = thread % 8;
    auto first = static_cast<int>(thread / 8);
    const uint16_t *from = corner + first * tensor.rowStride + 8 * eighth;
#pragma unroll
    for (int row = 0; row < kSide; row += kRowsAtOnce, from += kRowsAtOnce * tensor.rowStride)
#pragma unroll
      for (int panel = 0; panel < Panels; ++panel)
        copyAsync((&to[panel].at(first, eighth))[row * kSide / 8], from + panel * kSide,
                  row < rows - first &&
                      panel * kSide + 8 * static_cast<int>(eighth) < tensor.depth);
  }
};

/// An owner's end of the ring. It must release every stage, also those that it does not see.
template <typename Ring>
struct Reader {
  __device__ __forceinline__ void awaitOwn() {
    ring.ownHandover.full.await(ownPlace.parity); // `next` shows them to products.
    ownPlace.advance();
  }

  /// Gives the next stage, once it is full.
  __device__ __forceinline__ int next() {
    int stage = place.stage;
    ring.handovers[stage].full.await(place.parity);
    showCopiesToProducts();
    place.advance();
    return stage;
  }
  __device__ __forceinline__ void release(int stage) { ring.handovers[stage].release(); }

  /// Calls `read` for the part of a stream that is `seen`, if there is any.
  template <typename Read>
  __device__ __forceinline__ void pass(Range stream, Range seen, Read read) {
    if (seen.end > 0) {
      skip(seen.first - stream.first);
      read();
    }
    skip(stream.end - (seen.end > 0 ? seen.end : stream.first));
  }

  __device__ __forceinline__ void skip(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages)
      release(next());
  }

  Ring &ring;
  Cursor<1> ownPlace;
  Cursor<Ring::kStages> place;
};

} // namespace gpipe::runtime::cuda::hopper
