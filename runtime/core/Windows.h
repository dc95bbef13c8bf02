// Sliding-window geometry, for the targets' pooling kernels.

#pragma once

#include "gpipe/program.h"

#ifdef __CUDACC__
#define GPIPE_ANYWHERE __host__ __device__
#else
#define GPIPE_ANYWHERE
#endif

namespace gpipe::runtime {

/// Positions count pixels of one image, in row-major order.
GPIPE_ANYWHERE inline gpipe_int pixelsOf(const gpipe_int *extents) {
  return extents[0] * extents[1] * extents[2];
}

/// Calls `visit` with each input position that output position `output` reads, in order.
template <typename Visit>
GPIPE_ANYWHERE void forEachTap(const gpipe_window &w, gpipe_int output, Visit visit) {
  gpipe_int first[3];
  for (int axis = 2; axis >= 0; output /= w.output[axis--])
    first[axis] = output % w.output[axis] * w.strides[axis] - w.padding[axis];
  for (gpipe_int i = 0, z = first[0]; i < w.size[0]; ++i, z += w.dilations[0])
    for (gpipe_int j = 0, y = first[1]; j < w.size[1]; ++j, y += w.dilations[1])
      for (gpipe_int k = 0, x = first[2]; k < w.size[2]; ++k, x += w.dilations[2])
        if (z >= 0 && z < w.input[0] && y >= 0 && y < w.input[1] && x >= 0 && x < w.input[2])
          visit((z * w.input[1] + y) * w.input[2] + x);
}

/// Whether `value` replaces `best` as a window's maximum. The first of equals stays, and NaN wins.
GPIPE_ANYWHERE inline bool beats(float value, float best) { return value > best || value != value; }

} // namespace gpipe::runtime
