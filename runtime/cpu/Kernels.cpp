// The kernels that a fused kernel's form cannot express: pooling and lookups.

#include "core/Windows.h"
#include "cpu/Routines.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace gpipe::runtime::cpu {
namespace {

/// Threads that add into one tensor each take whole blocks of this many columns, so that no two
/// meet and every sum keeps its order.
constexpr gpipe_int kBlock = 32;

bool allInRange(const gpipe_lookup &lookup, const int64_t *indices) {
  return std::all_of(indices, indices + lookup.indices, [&](int64_t index) {
    return index >= -lookup.entries && index < lookup.entries;
  });
}

gpipe_int tableRow(const gpipe_lookup &lookup, gpipe_int outer, int64_t index) {
  return outer * lookup.entries + (index < 0 ? index + lookup.entries : index);
}

/// Adds the gradient of one window's maxima, for `width` channels, to the inputs that were largest.
void routeToMaxima(const gpipe_window &w, gpipe_int output, gpipe_int width, const float *input,
                   const float *gradient, float *result) {
  std::array<float, kBlock> best{};
  std::array<gpipe_int, kBlock> where{};
  bool first = true;
  forEachTap(w, output, [&](gpipe_int tap) {
    const float *values = input + tap * w.input_channels;
    for (gpipe_int c = 0; c < width; ++c) {
      bool wins = first || beats(values[c], best[c]);
      best[c] = wins ? values[c] : best[c];
      where[c] = wins ? tap : where[c];
    }
    first = false;
  });
  for (gpipe_int c = 0; c < width && !first; ++c)
    result[where[c] * w.input_channels + c] += gradient[c];
}

} // namespace

void pool(const gpipe_window &w, const float *input, float *output) {
  gpipe_int channels = w.input_channels, pixels = pixelsOf(w.output);
#pragma omp parallel for if (w.samples * pixels * channels >= kParallelFrom)
  for (gpipe_int index = 0; index < w.samples * pixels; ++index) {
    const float *image = input + index / pixels * pixelsOf(w.input) * channels;
    float *result = output + index * channels;
    std::fill_n(result, channels, w.maximum ? -INFINITY : 0);
    forEachTap(w, index % pixels, [&](gpipe_int tap) {
      const float *values = image + tap * channels;
      if (w.maximum)
        for (gpipe_int c = 0; c < channels; ++c)
          result[c] = beats(values[c], result[c]) ? values[c] : result[c];
      else
        for (gpipe_int c = 0; c < channels; ++c)
          result[c] += values[c];
    });
  }
}

void poolGrad(const gpipe_window &w, const float *input, const float *gradient, float *result) {
  gpipe_int channels = w.input_channels, imageSize = pixelsOf(w.input) * channels;
  std::fill_n(result, w.samples * imageSize, 0.0F);
#pragma omp parallel for collapse(2) if (w.samples * imageSize >= kParallelFrom)
  for (gpipe_int sample = 0; sample < w.samples; ++sample)
    for (gpipe_int first = 0; first < channels; first += kBlock) {
      gpipe_int width = std::min(kBlock, channels - first), start = sample * imageSize + first;
      for (gpipe_int output = 0; output < pixelsOf(w.output); ++output) {
        const float *dy = gradient + (sample * pixelsOf(w.output) + output) * channels + first;
        if (w.maximum)
          routeToMaxima(w, output, width, input + start, dy, result + start);
        else
          forEachTap(w, output, [&](gpipe_int tap) {
            for (gpipe_int c = 0; c < width; ++c)
              result[start + tap * channels + c] += dy[c];
          });
      }
    }
}

bool gather(const gpipe_lookup &lookup, const std::byte *table, const int64_t *indices,
            std::byte *result) {
  if (!allInRange(lookup, indices))
    return false;
  gpipe_int rows = lookup.outer * lookup.indices, rowBytes = lookup.inner * lookup.element_bytes;
#pragma omp parallel for if (rows * lookup.inner >= kParallelFrom)
  for (gpipe_int row = 0; row < rows; ++row)
    std::memcpy(result + row * rowBytes,
                table + tableRow(lookup, row / lookup.indices, indices[row % lookup.indices]) *
                            rowBytes,
                rowBytes);
  return true;
}

bool scatterAdd(const gpipe_lookup &lookup, const float *updates, const int64_t *indices,
                float *table) {
  if (!allInRange(lookup, indices))
    return false;
  if (!lookup.accumulate)
    std::fill_n(table, lookup.outer * lookup.entries * lookup.inner, 0.0F);
#pragma omp parallel for collapse(2) if (lookup.outer * lookup.indices * lookup.inner >=           \
                                             kParallelFrom)
  for (gpipe_int outer = 0; outer < lookup.outer; ++outer)
    for (gpipe_int first = 0; first < lookup.inner; first += kBlock)
      for (gpipe_int i = 0; i < lookup.indices; ++i) {
        const float *from = updates + (outer * lookup.indices + i) * lookup.inner;
        float *to = table + tableRow(lookup, outer, indices[i]) * lookup.inner;
        for (gpipe_int c = first; c < std::min(first + kBlock, lookup.inner); ++c)
          to[c] += from[c];
      }
  return true;
}

} // namespace gpipe::runtime::cpu
