// The buffers of a `GPIPE_ATTENTION` or `GPIPE_ATTENTION_GRAD` by name.

#pragma once

#include "gpipe/program.h"

#include <cstdint>

namespace gpipe::runtime {

/// Their offsets are applied. Those that the routine lacks are null.
struct AttentionBuffers {
  /// Of the queries, keys, values and output, and of their gradients.
  gpipe_type type;
  void *q, *k, *v;
  const float *bias, *mask;
  const int64_t *segments;
  const uint32_t *dropoutKeys;
  const gpipe_span *querySpans, *keySpans;
  void *output;
  float *statistics;
  void *outputGrad, *qGrad, *kGrad, *vGrad;
  float *biasGrad;
};

} // namespace gpipe::runtime
