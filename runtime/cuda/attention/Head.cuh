// One head of one sample: where its tensors lie, which scores it has, and what is added to them.

#pragma once

#include "cuda/attention/Bias.h"
#include "cuda/attention/Staging.h"
#include "cuda/attention/Tiled.h"
#include "cuda/attention/Tiles.cuh"

#include <climits>

namespace gpipe::runtime::cuda::tiles {

/// The shortest part of `range` with all that passes `test`. The whole block calls it.
template <typename Test>
__device__ __forceinline__ Range hullOf(Range range, Test test) {
  using namespace gpipe::cuda;
  int first = INT_MAX, end = 0;
  for (int position = range.first + static_cast<int>(threadIdx.x); position < range.end;
       position += kThreads)
    if (test(position)) {
      first = minimum(first, position);
      end = position + 1;
    }
  first = reduceRow<kThreads, int, minimum>(first);
  end = reduceRow<kThreads, int, maximum>(end);
  return {minimum(first, end), end};
}

/// `slope` is the derivative by the product of query and key.
struct Score {
  float value, slope;
};

/// Queries and keys go by their positions in the sample.
struct Head {
  __device__ __forceinline__ Head(const TiledArguments &arguments, gpipe_int sample, gpipe_int head)
      : arguments(arguments), a(arguments.attention), buffers(arguments.buffers),
        sample(static_cast<int>(sample)), head(static_cast<int>(head)),
        keyHead(static_cast<int>(head) / static_cast<int>(a.heads / a.key_heads)),
        queries(buffers.querySpans, a.queries, sample), keys(buffers.keySpans, a.keys, sample) {}

  __device__ __forceinline__ bool isLeftOut() const {
    return arguments.staged && arguments.staged[sample].keys > 0;
  }

  __device__ __forceinline__ Matrix matrix(void *data, const SampleRows &rows,
                                           const gpipe_heads &layout, gpipe_int index,
                                           gpipe_int depth, int position) const {
    return {data,
            buffers.type,
            rows.offsetOf(layout, position, index),
            layout.position_stride,
            rows.end() - position,
            static_cast<int>(depth)};
  }
  // Each starts at a position.
  __device__ __forceinline__ Matrix byQuery(void *data, gpipe_int depth, int query) const {
    return matrix(data, queries, queries.contiguous(a.heads, depth), head, depth, query);
  }
  __device__ __forceinline__ Matrix byKey(void *data, gpipe_int depth, int key) const {
    return matrix(data, keys, keys.contiguous(a.key_heads, depth), keyHead, depth, key);
  }
  __device__ __forceinline__ Matrix q(int query) const {
    return matrix(buffers.q, queries, a.q, head, a.depth, query);
  }
  __device__ __forceinline__ Matrix k(int key) const {
    return matrix(buffers.k, keys, a.k, keyHead, a.depth, key);
  }
  __device__ __forceinline__ Matrix v(int key) const {
    return matrix(buffers.v, keys, a.v, keyHead, a.value_depth, key);
  }
  __device__ __forceinline__ Matrix outputGrad(int query) const {
    return byQuery(buffers.outputGrad, a.value_depth, query);
  }

  /// A query's place among the statistics and the row products.
  __device__ __forceinline__ gpipe_int rowIndex(int query) const {
    return placeOfRow(a, sample, head, query);
  }
  __device__ __forceinline__ RowStatistics &statistics(int query) const {
    return reinterpret_cast<RowStatistics *>(buffers.statistics)[rowIndex(query)];
  }
  /// Only after the forward pass.
  __device__ __forceinline__ bool isBlind(int query) const {
    return a.leaks && statistics(query).maximum <= kBlind;
  }
  /// Only after cuDNN's forward pass.
  __device__ __forceinline__ bool isWhollyMasked(int query) const {
    return buffers.statistics[biasMaximumIndex(a, sample, head, query)] < kWhollyMasked;
  }

  __device__ __forceinline__ const int64_t *querySegments() const {
    return buffers.segments + sample * (a.queries + a.keys);
  }
  __device__ __forceinline__ const int64_t *keySegments() const {
    return querySegments() + a.queries;
  }
  __device__ __forceinline__ float maskEntry(bool isInside, int key) const {
    return buffers.mask[sample * a.mask.sample_stride + head * a.mask.head_stride +
                        (isInside ? 0 : a.mask.position_stride) + key];
  }

  /// Rounds once, here, so that all kernels find the same bits however large the bias is.
  __device__ __forceinline__ Score score(float product, int query, int key) const {
    bool isInside = key - query <= static_cast<int>(a.ahead) &&
                    query - key <= static_cast<int>(a.behind) &&
                    (!a.segmented || querySegments()[query] == keySegments()[key]);
    float bias = a.biased ? buffers.bias[sample * a.bias.sample_stride + head * a.bias.head_stride +
                                         query * a.bias.position_stride + key]
                          : 0.0F;
    float entry = a.masked ? maskEntry(isInside, key) : (isInside ? bias : -INFINITY);
    entry = (a.fills & GPIPE_FILLS_AHEAD) != 0 && key - query > static_cast<int>(a.ahead)
                ? -INFINITY
                : entry;
    if (entry == -INFINITY ||
        (entry <= kHiding &&
         (a.fills & (isInside ? GPIPE_FILLS_INSIDE : GPIPE_FILLS_OUTSIDE)) != 0))
      return {entry, 0};
    float added = a.masked ? entry + bias : bias;
    if (a.cap == 0)
      return {fmaf(product, a.scale, added), a.scale};
    float tangent = tanhf(product * a.scale);
    return {fmaf(tangent, a.cap, added), a.scale * a.cap * (1 - tangent * tangent)};
  }

  __device__ __forceinline__ bool drops() const { return a.dropout.matrices > 0; }
  /// That of query 0.
  __device__ __forceinline__ RandomRow randomMatrix() const {
    return drops() ? randomRowOf(a, buffers.dropoutKeys, sample, head, 0) : RandomRow{};
  }
  __device__ __forceinline__ bool keeps(const RandomRow &matrix, int query, int key) const {
    if (!drops())
      return true;
    RandomRow row = matrix.after(static_cast<uint64_t>(query) * static_cast<uint32_t>(a.keys));
    return isKept(a, static_cast<int>(randomWord(row.counter + key, row.firstKey, row.secondKey)));
  }

  __device__ __forceinline__ float scaleOfKept() const { return drops() ? a.dropout.scale : 1; }

  // The whole block calls the following.

  /// The lowest and the highest of a tile's segments.
  __device__ __forceinline__ void boundSegments(const int64_t *segments, int count, int64_t &lowest,
                                                int64_t &highest) const {
    using namespace gpipe::cuda;
    int64_t own = segments[static_cast<int>(threadIdx.x) % withinTile(count)];
    lowest = reduceRow<kThreads, int64_t, minimum>(own);
    highest = reduceRow<kThreads, int64_t, maximum>(own);
  }

  __device__ __forceinline__ Range allKeys() const { return {keys.span.first, keys.end()}; }

  /// The keys outside which all are hidden from a tile of queries.
  __device__ __forceinline__ Range visibleKeys(int firstQuery) const {
    using namespace gpipe::cuda;
    Range band{maximum(keys.span.first, firstQuery - static_cast<int>(a.behind)),
               minimum(keys.end(), firstQuery + kTile + static_cast<int>(a.ahead))};
    if (!a.masked && !a.segmented)
      return band;
    int64_t lowest = 0, highest = 0;
    if (a.segmented)
      boundSegments(querySegments() + firstQuery, queries.end() - firstQuery, lowest, highest);
    return hullOf(band, [&](int key) {
      return !(a.masked && maskEntry(true, key) <= kHiding) &&
             (!a.segmented || (keySegments()[key] >= lowest && keySegments()[key] <= highest));
    });
  }

  /// The queries outside which none weighs any of a tile of keys.
  __device__ __forceinline__ Range weighingQueries(int firstKey) const {
    using namespace gpipe::cuda;
    Range band{maximum(queries.span.first, firstKey - static_cast<int>(a.ahead)),
               minimum(queries.end(), firstKey + kTile + static_cast<int>(a.behind))};
    int own = firstKey + static_cast<int>(threadIdx.x) % withinTile(keys.end() - firstKey);
    if (a.masked && __syncthreads_count(!(maskEntry(true, own) <= kHiding)) == 0)
      band.end = band.first;
    if (!a.leaks && !a.segmented)
      return band;
    int64_t lowest = 0, highest = 0;
    if (a.segmented)
      boundSegments(keySegments() + firstKey, keys.end() - firstKey, lowest, highest);
    return hullOf(a.leaks ? Range{queries.span.first, queries.end()} : band, [&](int query) {
      return isBlind(query) || (query >= band.first && query < band.end &&
                                (!a.segmented || (querySegments()[query] >= lowest &&
                                                  querySegments()[query] <= highest)));
    });
  }

  const TiledArguments &arguments;
  const gpipe_attention &a;
  const AttentionBuffers &buffers;
  int sample, head, keyHead;
  SampleRows queries, keys;
};

} // namespace gpipe::runtime::cuda::tiles
