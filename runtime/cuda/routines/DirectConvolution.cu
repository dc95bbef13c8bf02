// The convolutions that cuDNN refuses, by their definition. A thread sums one element.

#include "core/Windows.h"
#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {
namespace {

/// The filter is [outputs, taps, groupInputs].
struct Shape {
  Window window;
  gpipe_int samples, inputs, outputs, groupInputs, groupOutputs;
};

template <typename T>
__device__ float dot(const T *a, const T *b, gpipe_int count, gpipe_int bStride) {
  float total = 0;
  for (gpipe_int i = 0; i < count; ++i)
    total += static_cast<float>(a[i]) * static_cast<float>(b[i * bStride]);
  return total;
}

template <typename T>
__global__ void convolve(const T *input, const T *filter, T *output, Shape s) {
  const Window &w = s.window;
  forEachItem(s.samples * w.outputPixels * s.outputs, [&](gpipe_int item) {
    gpipe_int sample = item, channel = peel(sample, s.outputs);
    gpipe_int pixel = peel(sample, w.outputPixels);
    const T *image =
        input + sample * w.inputPixels * s.inputs + channel / s.groupOutputs * s.groupInputs;
    float total = 0;
    w.forEachTap(static_cast<int>(pixel), [&](int position, int tap) {
      total += dot(image + position * s.inputs, filter + (channel * w.taps + tap) * s.groupInputs,
                   s.groupInputs, 1);
    });
    output[item] = static_cast<T>(total);
  });
}

template <typename T>
__global__ void inputGrad(const T *gradient, const T *filter, T *result, Shape s) {
  const Window &w = s.window;
  forEachItem(s.samples * w.inputPixels * s.inputs, [&](gpipe_int item) {
    gpipe_int sample = item, group = peel(sample, s.inputs), channel = peel(group, s.groupInputs);
    gpipe_int pixel = peel(sample, w.inputPixels);
    const T *image = gradient + sample * w.outputPixels * s.outputs + group * s.groupOutputs;
    const T *weights = filter + group * s.groupOutputs * w.taps * s.groupInputs + channel;
    float total = 0;
    w.forEachReader(static_cast<int>(pixel), [&](int position, int tap) {
      total += dot(image + position * s.outputs, weights + tap * s.groupInputs, s.groupOutputs,
                   w.taps * s.groupInputs);
    });
    result[item] = static_cast<T>(total);
  });
}

template <typename T>
__global__ void filterGrad(const T *input, const T *gradient, T *result, Shape s) {
  forEachItem(s.outputs * s.window.taps * s.groupInputs, [&](gpipe_int item) {
    gpipe_int output = item, channel = peel(output, s.groupInputs);
    Window w = s.window.onlyTap(static_cast<int>(peel(output, s.window.taps)));
    channel += output / s.groupOutputs * s.groupInputs;
    float total = 0;
    for (gpipe_int sample = 0; sample < s.samples; ++sample) {
      const T *x = input + sample * w.inputPixels * s.inputs + channel;
      const T *dy = gradient + sample * w.outputPixels * s.outputs + output;
      float subtotal = 0; // One sum over the whole batch would lose more to rounding.
      for (int pixel = 0; pixel < w.outputPixels; ++pixel)
        w.forEachTap(pixel, [&](int position, int) {
          subtotal += static_cast<float>(x[position * s.inputs]) *
                      static_cast<float>(dy[pixel * s.outputs]);
        });
      total += subtotal;
    }
    result[item] = static_cast<T>(total);
  });
}

} // namespace

Routine prepareDirectConvolution(cudaStream_t stream, const gpipe_routine &routine) {
  const gpipe_window &w = routine.window;
  Shape shape{Window(w),
              w.samples,
              w.input_channels,
              w.output_channels,
              w.input_channels / w.groups,
              w.output_channels / w.groups};
  return withFloat(typeOfResult(routine), [&]<typename T>(T) -> Routine {
    void (*kernel)(const T *, const T *, T *, Shape) = convolve<T>;
    if (routine.function != GPIPE_CONV)
      kernel = routine.function == GPIPE_CONV_INPUT_GRAD ? &inputGrad<T> : &filterGrad<T>;
    auto launch = loadKernel(kernel, routine.operands.items[2].bytes / sizeof(T), stream);
    return {[=](void *const *buffers, std::byte *) {
              launch(Buffer{buffers[0]}, Buffer{buffers[1]}, Buffer{buffers[2]}, shape);
            },
            0, "direct"};
  });
}

} // namespace gpipe::runtime::cuda
