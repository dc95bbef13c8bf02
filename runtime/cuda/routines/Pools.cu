// Pools and their gradients. A thread takes one pack of one pixel's channels.

#include "core/Windows.h"
#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {
namespace {

struct Pool {
  Window window;
  gpipe_int samples, packs;
  bool maximum;

  __host__ __device__ gpipe_int inputSize() const { return window.inputPixels * packs; }
  __host__ __device__ gpipe_int outputSize() const { return window.outputPixels * packs; }
};

/// For each channel, the tap of a window's maximum.
template <typename P, typename Tap>
using Taps = Pack<Tap, kWidthOf<P>>;

/// Calls `visit(values, tap)` for the window of one pack of the output.
template <typename P, typename Visit>
__device__ __forceinline__ void readWindow(const P *input, gpipe_int item, const Pool &p,
                                           Visit visit) {
  gpipe_int column = peel(item, p.packs), output = peel(item, p.window.outputPixels);
  const P *image = input + item * p.inputSize() + column;
  p.window.forEachTap(static_cast<int>(output), [&](int position, int tap) {
    visit(convert<float>(image[position * p.packs]), tap);
  });
}

template <typename P>
__global__ void pool(const P *__restrict__ input, P *__restrict__ output, Pool p) {
  forEachItem(p.samples * p.outputSize(), [&](gpipe_int item) {
    Floats<P> result;
    for (float &value : result.elements)
      value = p.maximum ? -INFINITY : 0;
    readWindow(input, item, p, [&](Floats<P> values, int) {
      if (!p.maximum)
        return result += values;
      for (int i = 0; i < kWidthOf<P>; ++i)
        if (beats(values[i], result[i]))
          result[i] = values[i];
    });
    output[item] = convert<ElementOf<P>>(result);
  });
}

template <typename P, typename Tap>
__global__ void locateMaxima(const P *__restrict__ input, Taps<P, Tap> *__restrict__ maxima,
                             Pool p) {
  forEachItem(p.samples * p.outputSize(), [&](gpipe_int item) {
    Floats<P> best{};
    Pack<int, kWidthOf<P>> taps{};
    bool first = true;
    readWindow(input, item, p, [&](Floats<P> values, int tap) {
      for (int i = 0; i < kWidthOf<P>; ++i)
        if (first || beats(values[i], best[i])) {
          best[i] = values[i];
          taps[i] = tap;
        }
      first = false;
    });
    Taps<P, Tap> narrowed;
    for (int i = 0; i < kWidthOf<P>; ++i)
      narrowed[i] = static_cast<Tap>(taps[i]);
    maxima[item] = narrowed;
  });
}

/// Each input collects from the windows that read it, so no two threads write one element.
template <typename P, typename Tap>
__global__ void poolGrad(const P *__restrict__ gradient, const Taps<P, Tap> *__restrict__ maxima,
                         P *__restrict__ result, Pool p) {
  forEachItem(p.samples * p.inputSize(), [&](gpipe_int item) {
    gpipe_int sample = item, column = peel(sample, p.packs);
    gpipe_int input = peel(sample, p.window.inputPixels);
    Floats<P> total{};
    p.window.forEachReader(static_cast<int>(input), [&](int output, int tap) {
      gpipe_int at = sample * p.outputSize() + output * p.packs + column;
      Floats<P> terms = convert<float>(gradient[at]);
      if (p.maximum) {
        Taps<P, Tap> taps = maxima[at];
        for (int i = 0; i < kWidthOf<P>; ++i)
          terms[i] = taps[i] == tap ? terms[i] : 0;
      }
      total += terms;
    });
    result[item] = convert<ElementOf<P>>(total);
  });
}

template <typename P, typename Tap>
Routine prepareGradient(cudaStream_t stream, const gpipe_window &w, size_t workspaceLimit) {
  // Samples go in groups whose maxima take little workspace, and stay in the L2 cache.
  auto groupBytes = static_cast<gpipe_int>(std::min<size_t>(workspaceLimit, 16 << 20));
  Pool whole{Window(w), w.samples, w.input_channels / kWidthOf<P>, w.maximum != 0};
  gpipe_int sampleBytes = w.maximum ? whole.outputSize() * sizeof(Taps<P, Tap>) : 0;
  gpipe_int group =
      w.maximum ? std::clamp<gpipe_int>(groupBytes / sampleBytes, 1, w.samples) : w.samples;
  auto locate = loadKernel(locateMaxima<P, Tap>, group * whole.outputSize(), stream);
  auto collect = loadKernel(poolGrad<P, Tap>, group * whole.inputSize(), stream);
  return {[=](void *const *buffers, std::byte *workspace) {
            Pool p = whole;
            for (gpipe_int first = 0; first < whole.samples; first += group) {
              p.samples = std::min(group, whole.samples - first);
              Buffer maxima{p.maximum ? workspace : nullptr};
              if (p.maximum)
                locate(static_cast<P *>(buffers[0]) + first * p.inputSize(), maxima, p);
              collect(static_cast<P *>(buffers[1]) + first * p.outputSize(), maxima,
                      static_cast<P *>(buffers[2]) + first * p.inputSize(), p);
            }
          },
          static_cast<size_t>(group * sampleBytes)};
}

} // namespace

Routine preparePool(cudaStream_t stream, const gpipe_routine &routine) {
  const gpipe_window &w = routine.window;
  return withPack(typeOfResult(routine), w.input_channels, [&]<typename P>(P) -> Routine {
    Pool p{Window(w), w.samples, w.input_channels / kWidthOf<P>, w.maximum != 0};
    auto launch = loadKernel(pool<P>, p.samples * p.outputSize(), stream);
    return {[=](void *const *buffers, std::byte *) {
      launch(Buffer{buffers[0]}, Buffer{buffers[1]}, p);
    }};
  });
}

Routine preparePoolGrad(cudaStream_t stream, const gpipe_routine &routine, size_t workspaceLimit) {
  const gpipe_window &w = routine.window;
  return withPack(typeOfResult(routine), w.input_channels, [&]<typename P>(P) -> Routine {
    return (Window(w).taps <= UINT8_MAX ? prepareGradient<P, uint8_t>
                                        : prepareGradient<P, int>)(stream, w, workspaceLimit);
  });
}

} // namespace gpipe::runtime::cuda
