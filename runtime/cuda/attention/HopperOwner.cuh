// What an owner does with its tile in both passes of Hopper's attention.

#pragma once

#include "cuda/attention/HopperRing.cuh"
#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda::hopper {

using gpipe::cuda::quickExp2;

template <float (*Combine)(float, float)>
__device__ __forceinline__ float combineRow(float value) {
  return gpipe::cuda::reduceRow<4, float, Combine>(value);
}

__device__ __forceinline__ float larger(float a, float b) { return fmaxf(a, b); }

__device__ __forceinline__ void drop(Fragments &weights, uint32_t kept) {
  unrolled<Sums::kCount>([&](int i) {
    if ((kept >> i & 1) == 0)
      weights.steps[i / 8][i / 2 % 4] &= 0xffff0000U >> i % 2 * 16;
  });
}

/// Where an own tile lies.
struct Place {
  /// Whether it has this one of a thread's two rows.
  __device__ __forceinline__ bool has(int half) const { return Sums::rowOf(half) < rows; }
  __device__ __forceinline__ gpipe_int indexOf(const gpipe_attention &a, int half) const {
    return placeOfRow(a, sample, head, position + Sums::rowOf(half));
  }

  int sample, head, row, position, rows;
};

/// Exponents and logarithms are to the base 2.
template <typename T, int Panels, bool ByKey>
struct Owner {
  __device__ __forceinline__ Owner(const Arguments &x, const Item &item, int number)
      : x(x), a(x.pass.attention), item(item), number(number),
        ownStart(item.get(&Task::position, number) - item.get(&gpipe_span::first)),
        streamedRows(item.get(&gpipe_span::count)) {}

  __device__ __forceinline__ float exponentScale() const { return a.scale * 1.442695041F; }
  __device__ __forceinline__ bool drops() const { return a.dropout.matrices > 0; }
  __device__ __forceinline__ float scaleOfKept() const { return drops() ? a.dropout.scale : 1; }
  __device__ __forceinline__ Place place() const {
    return {item.get(&Task::sample), item.get(&Task::head, number), item.get(&Task::row, number),
            item.get(&Task::position, number), item.get(&Task::rows, number)};
  }

  template <typename Left>
  __device__ __forceinline__ static void startScores(Sums &scores, Left (&left)[Panels],
                                                     Panel (&right)[Panels]) {
    unrolled<Panels>([&](int i) { multiply<T, true>(scores, left[i], right[i], i > 0); });
    endProducts();
  }

  __device__ __forceinline__ static void startSums(Sums (&sums)[Panels], Fragments &weights,
                                                   Panel (&right)[Panels]) {
    unrolled<Panels>([&](int i) { multiply<T, false>(sums[i], weights, right[i], true); });
  }

  /// Hides the scores outside the band. Queries past the end are zeros, which add nothing.
  __device__ __forceinline__ void hide(Sums &scores, int streamedTile) const {
    int start = streamedTile * kSide, distance = ownStart - start;
    int last = ByKey ? kSide : streamedRows - 1 - start;
    if (distance + kSide - 1 <= x.before && distance + x.after >= kSide - 1 && last >= kSide - 1)
      return;
    unrolled<2>([&](int half) {
      int own = distance + Sums::rowOf(half), lowest = own - x.before - Sums::firstColumn(),
          highest = minimum(own + x.after, last) - Sums::firstColumn();
      unrolled<Sums::kCount>([&](int i) {
        if (Sums::halfOf(i) == half && (Sums::offsetOf(i) < lowest || Sums::offsetOf(i) > highest))
          scores[i] = -INFINITY;
      });
    });
  }

  /// A bit for each element of the share that dropout keeps.
  __device__ __forceinline__ uint32_t keptIn(int streamedTile, const RandomRow &matrix) const {
    int first = item.get(&gpipe_span::first);
    uint32_t kept = 0, firstColumn = first + streamedTile * kSide + Sums::firstColumn();
#pragma unroll(ByKey ? 8 : Sums::kCount)
    for (int i = 0; i < Sums::kCount; ++i) {
      uint32_t own = first + ownStart + Sums::rowOf(Sums::halfOf(i)),
               other = firstColumn + Sums::offsetOf(i);
      RandomRow row = matrix.after(uint64_t{ByKey ? other : own} * static_cast<uint32_t>(a.keys));
      uint32_t word = randomWord(row.counter + (ByKey ? own : other), row.firstKey, row.secondKey);
      kept |= uint32_t{isKept(a, static_cast<int>(word))} << i;
    }
    return kept;
  }

  /// Where the random words of the query head start, in this round of the stream.
  __device__ __forceinline__ RandomRow randomMatrix(int round = 0) const {
    if (!drops())
      return {};
    int head = ByKey ? item.get(&Task::firstStreamedHead) + round : item.get(&Task::head, number);
    return randomRowOf(a, x.pass.buffers.dropoutKeys, item.get(&Task::sample), head, 0);
  }

  /// Rounds each row times its factor. Neighbouring lanes trade pairs, to fill whole sectors.
  __device__ __forceinline__ void store(const Operand &result, const Place &place,
                                        Sums (&sums)[Panels], Pack<float, 2> factors) const {
    bool isOdd = lane() % 2 != 0;
    int column = isOdd ? 8 + Sums::firstColumn() - 2 : Sums::firstColumn();
    unrolled<2>([&](int half) {
      uint16_t *row = result.at(place.sample, place.row + Sums::rowOf(half), place.head) + column;
      unrolled<Panels * kSteps>([&](int step) {
        float *own = &sums[step / kSteps][step % kSteps * 8 + 2 * half];
        uint32_t left = roundPair<T>(own[0] * factors[half], own[1] * factors[half]),
                 right = roundPair<T>(own[4] * factors[half], own[5] * factors[half]);
        uint32_t traded = __shfl_xor_sync(kWholeWarp, isOdd ? left : right, 1);
        Pack<uint32_t, 2> four{isOdd ? traded : left, isOdd ? right : traded};
        if (place.has(half) && 16 * step + column < result.depth)
          gpipe::cuda::store(reinterpret_cast<uint32_t *>(row + 16 * step), four);
      });
    });
  }

  const Arguments &x;
  const gpipe_attention &a;
  const Item &item;
  int number;
  /// The first own position, counted from the stream's first; and the stream's whole length.
  int ownStart, streamedRows;
};

} // namespace gpipe::runtime::cuda::hopper
