// The kernels that a fused kernel's form cannot express: pooling and lookups. Those that compute
// do so in float32, on widened copies of any other floats.

#include "core/Windows.h"
#include "cpu/Instructions.h"
#include "cpu/Routines.h"
#include "gpipe/contract/CpuBlocking.h"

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
void routeToMaxima(const Window &window, int output, gpipe_int channels, gpipe_int width,
                   const float *input, const float *gradient, float *result) {
  std::array<float, kBlock> best{};
  std::array<int, kBlock> where{};
  bool first = true;
  window.forEachTap(output, [&](int position, int) {
    const float *values = input + position * channels;
    for (gpipe_int c = 0; c < width; ++c) {
      bool wins = first || beats(values[c], best[c]);
      best[c] = wins ? values[c] : best[c];
      where[c] = wins ? position : where[c];
    }
    first = false;
  });
  for (gpipe_int c = 0; c < width && !first; ++c)
    result[where[c] * channels + c] += gradient[c];
}

/// A window's pixels, for the vector kernels. They take max pools of whole cache lines of channels.
class ListedWindow {
public:
  static bool suits(const gpipe_window &w, const Window &window) {
    return w.maximum && w.input_channels % kLine == 0 && window.taps <= kMostTaps;
  }

  ListedWindow(const Window &window, int output, const float *input, gpipe_int channels)
      : listed{input, pixels.data(), 0, channels} {
    window.forEachTap(output, [&](int position, int) { pixels[listed.count++] = position; });
  }

  static constexpr int kMostTaps = 64;
  std::array<int, kMostTaps> pixels;
  PoolWindow listed;
};

void pool(const gpipe_window &w, const Window &window, const float *input, float *output) {
  gpipe_int channels = w.input_channels, pixels = window.outputPixels;
#pragma omp parallel for if (w.samples * pixels * channels >= kParallelFrom)
  for (gpipe_int index = 0; index < w.samples * pixels; ++index) {
    const float *image = input + index / pixels * window.inputPixels * channels;
    float *result = output + index * channels;
    if (ListedWindow::suits(w, window)) {
      ListedWindow own(window, static_cast<int>(index % pixels), image, channels);
      simdKernels().findMaxima(own.listed, channels, result);
      continue;
    }
    std::fill_n(result, channels, w.maximum ? -INFINITY : 0);
    window.forEachTap(static_cast<int>(index % pixels), [&](int position, int) {
      const float *values = image + position * channels;
      if (w.maximum)
        for (gpipe_int c = 0; c < channels; ++c)
          result[c] = beats(values[c], result[c]) ? values[c] : result[c];
      else
        for (gpipe_int c = 0; c < channels; ++c)
          result[c] += values[c];
    });
  }
}

void poolGrad(const gpipe_window &w, const Window &window, const float *input,
              const float *gradient, float *result) {
  gpipe_int channels = w.input_channels, imageSize = window.inputPixels * channels;
  std::fill_n(result, w.samples * imageSize, 0.0F);
#pragma omp parallel for collapse(2) if (w.samples * imageSize >= kParallelFrom)
  for (gpipe_int sample = 0; sample < w.samples; ++sample)
    for (gpipe_int first = 0; first < channels; first += kBlock) {
      gpipe_int width = std::min(kBlock, channels - first), start = sample * imageSize + first;
      for (int output = 0; output < window.outputPixels; ++output) {
        const float *dy = gradient + (sample * window.outputPixels + output) * channels + first;
        if (ListedWindow::suits(w, window))
          simdKernels().routeToMaxima(ListedWindow(window, output, input + start, channels).listed,
                                      width, dy, result + start);
        else if (w.maximum)
          routeToMaxima(window, output, channels, width, input + start, dy, result + start);
        else
          window.forEachTap(output, [&](int position, int) {
            for (gpipe_int c = 0; c < width; ++c)
              result[start + position * channels + c] += dy[c];
          });
      }
    }
}

/// This and `scatterAdd` return false if an index is out of range.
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

} // namespace

Routine preparePool(const gpipe_routine &routine) {
  auto run = [w = routine.window, window = Window(routine.window)](void *const *b, std::byte *) {
    pool(w, window, Buffer{b[0]}, Buffer{b[1]});
  };
  return widened(routine, {run}, prepareConversion);
}

Routine preparePoolGrad(const gpipe_routine &routine) {
  auto run = [w = routine.window, window = Window(routine.window)](void *const *b, std::byte *) {
    poolGrad(w, window, Buffer{b[0]}, Buffer{b[1]}, Buffer{b[2]});
  };
  return widened(routine, {run}, prepareConversion);
}

Routine prepareGather(const gpipe_routine &routine, int *badIndex) {
  return {[lookup = routine.lookup, badIndex](void *const *b, std::byte *) {
    *badIndex |= !gather(lookup, Buffer{b[0]}, Buffer{b[1]}, Buffer{b[2]});
  }};
}

Routine prepareScatterAdd(const gpipe_routine &routine, int *badIndex) {
  auto run = [lookup = routine.lookup, badIndex](void *const *b, std::byte *) {
    *badIndex |= !scatterAdd(lookup, Buffer{b[0]}, Buffer{b[1]}, Buffer{b[2]});
  };
  return widened(routine, {run}, prepareConversion);
}

} // namespace gpipe::runtime::cpu
