// Attention of a few rows of one request, to the pages of one key head. Blocks of keys start at
// fixed positions, so a row's bits do not depend on the rows beside it.

#pragma once

#include "cpu/simd/Rows.h"
#include "cpu/simd/Simd.h"
#include "cpu/simd/Tiles.h"

namespace gpipe::runtime::cpu {
namespace {

class CachedHead {
public:
  CachedHead(const CachedCall &call, CachedRows rows, gpipe_int keyHead, float *scratch)
      : call(call), a(call.shape), rows(rows), keyHead(keyHead), sharers(a.heads / a.key_heads),
        count(rows.count * sharers), slot(call.slots[rows.first]), depth(paddedDepth(a.depth)),
        width(paddedDepth(a.value_depth)), widened(scratch),
        queries(widened + kPageKeys * (depth + width)), outputs(queries + count * depth),
        scores(outputs + count * width), maxima(scores + count * kCachedKeys),
        sums(maxima + count) {}

  void run() const {
    for (gpipe_int query = 0; query < count; ++query) {
      readRow(call.q, rowOf(query) * a.q.position_stride + headOf(query) * a.q.head_stride, a.depth,
              queries + query * depth);
      maxima[query] = -kInfinity;
      sums[query] = 0;
    }
    __builtin_memset(outputs, 0, count * width * sizeof(float));
    if (slot != 0) {
      // A request's rows come in the order of their positions.
      gpipe_int first = bandOf(a, call.positions[rows.first]).first / kPageKeys * kPageKeys;
      gpipe_int end = bandOf(a, call.positions[rows.first + rows.count - 1]).end;
      for (gpipe_int next = 0; first < end; first = next)
        addKeys(first, next = least(end, (first / kCachedKeys + 1) * kCachedKeys));
    }
    for (gpipe_int query = 0; query < count; ++query) {
      Rows row{call.output, call.type, (rowOf(query) * a.heads + headOf(query)) * a.value_depth, 0,
               a.value_depth};
      row.write(1, outputs + query * width, width, sums[query] == 0 ? 0 : 1 / sums[query]);
    }
  }

private:
  gpipe_int rowOf(gpipe_int query) const { return rows.first + query / sharers; }
  gpipe_int headOf(gpipe_int query) const { return keyHead * sharers + query % sharers; }

  void readRow(const void *tensor, gpipe_int first, gpipe_int elements, float *to) const {
    Rows{const_cast<void *>(tensor), call.type, first, 0, elements}.read(1, to, elements);
  }

  /// So many elements from `bytes` into the head's part of a page, as float32.
  const float *inPage(gpipe_int key, gpipe_int bytes, gpipe_int elements) const {
    const char *start = pageOf(a, call, slot, key) + keyHead * call.layout.head + bytes;
    if (call.type == GPIPE_F32)
      return reinterpret_cast<const float *>(start);
    readRow(start, 0, elements, widened);
    return widened;
  }

  /// `first` starts a page.
  void addKeys(gpipe_int first, gpipe_int end) const {
    for (gpipe_int key = first; key < end; key += kPageKeys)
      multiply({a.depth, queries, depth, 1, inPage(key, 0, a.depth * kPageKeys), kPageKeys,
                scores + key - first, kCachedKeys, false},
               count, kPageKeys / kLanes);
    for (gpipe_int query = 0; query < count; ++query) {
      adjustScores(query, first, end);
      weigh(query, pagesFor(end - first) * kPageKeys);
    }
    for (gpipe_int key = first; key < end; key += kPageKeys) {
      gpipe_int keys = least(kPageKeys, end - key);
      multiply({keys, scores + key - first, kCachedKeys, 1,
                inPage(key, call.layout.values, keys * width), width, outputs, width, true},
               count, width / kLanes);
    }
  }

  /// The rest of the last page holds no keys yet, and so gets minus infinity too.
  void adjustScores(gpipe_int query, gpipe_int first, gpipe_int end) const {
    gpipe_int position = call.positions[rowOf(query)], head = headOf(query);
    float *own = scores + query * kCachedKeys;
    KeyRange band = bandOf(a, position);
    auto from = static_cast<int>(greatest(band.first, first) - first),
         to = static_cast<int>(least(band.end, end) - first);
    for (int i = 0; i < pagesFor(end - first) * kPageKeys; i += kLanes) {
      Floats x = load(own + i) * a.scale;
      if (a.cap != 0)
        x = a.cap * hyperbolicTangent(x);
      Integers keys = laneNumbers() + i;
      store(own + i, ((keys >= from) & (keys < to)) ? x : splat(-kInfinity));
    }
    if (call.bias) {
      const float *bias =
          call.bias + position * a.bias.position_stride + head * a.bias.head_stride + first;
#pragma omp simd
      for (int i = from; i < to; ++i)
        own[i] += bias[i];
    }
    for (int page = from / kPageKeys * kPageKeys; call.mask && page < to; page += kPageKeys) {
      const float *mask =
          reinterpret_cast<const float *>(pageOf(a, call, slot, first + page) + call.layout.mask) +
          head * kPageKeys;
      gpipe_int stop = least(to, page + kPageKeys);
#pragma omp simd
      for (gpipe_int i = greatest(from, page); i < stop; ++i)
        own[i] += mask[i - page];
    }
    for (int i = from; call.segments && i < to; ++i)
      if (call.segments[a.queries + first + i] != call.segments[position])
        own[i] = -kInfinity;
  }

  /// Turns scores into weights, and brings what is summed so far to their new maximum.
  void weigh(gpipe_int query, gpipe_int keys) const {
    float *own = scores + query * kCachedKeys;
    Floats largest = splat(maxima[query]);
    for (gpipe_int i = 0; i < keys; i += kLanes)
      largest = load(own + i) > largest ? load(own + i) : largest;
    float maximum = -kInfinity;
#pragma omp simd reduction(max : maximum)
    for (int lane = 0; lane < kLanes; ++lane)
      maximum = largest[lane] > maximum ? largest[lane] : maximum;
    float shift = maximum == -kInfinity ? 0 : maximum;
    Floats total{};
    for (gpipe_int i = 0; i < keys; i += kLanes) {
      Floats weights = exponential(load(own + i) - shift);
      store(own + i, weights);
      total += weights;
    }
    float factor = exponential(splat(maxima[query] - shift))[0];
    for (gpipe_int i = 0; i < width; i += kLanes)
      store(outputs + query * width + i, load(outputs + query * width + i) * factor);
    sums[query] = sums[query] * factor + sumOfLanes(total);
    maxima[query] = maximum;
  }

  const CachedCall &call;
  const gpipe_attention &a;
  CachedRows rows;
  /// `count` is the queries: those of each row's heads that share the key head.
  gpipe_int keyHead, sharers, count, slot, depth, width;
  float *widened, *queries, *outputs, *scores, *maxima, *sums;
};

inline void attendCached(const CachedCall &call, CachedRows rows, gpipe_int keyHead,
                         float *scratch) {
  CachedHead(call, rows, keyHead, scratch).run();
}

} // namespace
} // namespace gpipe::runtime::cpu
