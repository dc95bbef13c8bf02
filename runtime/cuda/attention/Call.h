// What all ways to compute attention need to run a routine.

#pragma once

#include "core/AttentionBuffers.h"
#include "gpipe/contract/Scores.h"

#include <cuda_runtime_api.h>

namespace gpipe::runtime::cuda {

/// The type of the queries, keys, values and output.
inline gpipe_type attentionType(const gpipe_routine &routine) {
  return routine.operands.items[0].type;
}

/// A probability is exp(score - maximum) * factor. One log-sum-exp would not do: in a row that the
/// lowest float masks wholly, the maximum would swallow the sum.
struct alignas(8) RowStatistics {
  float maximum, factor;
};

/// A query's place among the statistics and the row products.
GPIPE_ANYWHERE inline gpipe_int placeOfRow(const gpipe_attention &a, gpipe_int sample,
                                           gpipe_int head, int query) {
  return (sample * a.heads + head) * a.queries + query;
}

/// Positions in a sample, or tiles of those.
struct Range {
  int first, end;
};

/// One sample's queries or keys, whether or not they are packed.
struct SampleRows {
  GPIPE_ANYWHERE SampleRows(const gpipe_span *spans, gpipe_int length, gpipe_int sample)
      : span(spans ? spans[sample] : gpipe_span{0, 0, static_cast<int>(length)}),
        sample(spans ? 0 : sample), length(length) {}

  GPIPE_ANYWHERE int end() const { return span.first + span.count; }
  GPIPE_ANYWHERE gpipe_int offsetOf(const gpipe_heads &layout, gpipe_int position,
                                    gpipe_int head) const {
    return sample * layout.sample_stride +
           (span.row + position - span.first) * layout.position_stride + head * layout.head_stride;
  }
  /// The layout of a result.
  GPIPE_ANYWHERE gpipe_heads contiguous(gpipe_int heads, gpipe_int depth) const {
    return {0, length * heads * depth, heads * depth, depth};
  }

  gpipe_span span;
  gpipe_int sample, length;
};

/// A kernel with one parameter, and its grid. Making one loads the kernel.
class AttentionLaunch {
public:
  AttentionLaunch(const void *entry, gpipe_int blocks, unsigned threads, size_t sharedBytes = 0);
  void enqueue(void *argument, cudaStream_t stream) const;

private:
  const void *entry;
  unsigned blocks, threads;
  size_t sharedBytes;
};

} // namespace gpipe::runtime::cuda
