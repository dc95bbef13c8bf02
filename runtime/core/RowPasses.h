// What the targets' sorts and suppressions share, so that they decide alike.

#pragma once

#include "gpipe/contract/Scores.h"

namespace gpipe::runtime {

/// Whether the element at `a` sorts before that at `b`.
template <typename T>
GPIPE_ANYWHERE bool sortsBefore(const T *row, int a, int b, bool descending) {
  T low = row[descending ? b : a], high = row[descending ? a : b];
  // NOLINTNEXTLINE(misc-redundant-expression): it finds NaN.
  bool isLowNan = low != low, isHighNan = high != high;
  if (low == high || (isLowNan && isHighNan))
    return a < b;
  return low < high || isHighNan;
}

/// Whether the intersection over union of two boxes is above `threshold`.
GPIPE_ANYWHERE inline bool overlaps(const float *a, const float *b, float threshold) {
  auto shared = [&](int axis) {
    return (a[axis + 2] < b[axis + 2] ? a : b)[axis + 2] - (a[axis] > b[axis] ? a : b)[axis];
  };
  auto areaOf = [](const float *box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  float both = shared(0) * shared(1);
  return shared(0) > 0 && shared(1) > 0 && both / (areaOf(a) + areaOf(b) - both) > threshold;
}

/// Calls `prepare` with a value of the rows' type.
template <typename Prepare>
auto withNumber(gpipe_type type, Prepare prepare) {
  if (type == GPIPE_F32)
    return prepare(0.0F);
  return type == GPIPE_I32 ? prepare(int32_t{}) : prepare(int64_t{});
}

} // namespace gpipe::runtime
