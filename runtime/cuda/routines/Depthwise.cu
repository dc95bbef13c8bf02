// Depthwise convolutions of images, which gain nothing from tensor cores. A thread keeps one
// channel's filter, or its gradient, in registers, and walks down strips of that channel, reading
// each row once. Neighbouring threads have neighbouring channels.

#include "cuda/routines/GridStride.cuh"

#include <array>

namespace gpipe::runtime::cuda {
namespace {

using gpipe::cuda::kBlockThreads;
using gpipe::cuda::kWarpThreads;

/// Blocks of a grid are this small so that three fit an SM with the registers of the largest
/// window.
constexpr int kThreads = 128, kResidentBlocks = 3;
/// The columns of the output in a strip. The usual sides of images are multiples of it.
constexpr int kStrip = 7;

struct Extent {
  int rows, columns;
};

/// The input's gradient is a convolution too: of the output's, with the filter turned round. A
/// stride of 2 puts zeros between the pixels that it reads, which `spacing` stands for.
struct Shape {
  Extent input, output, padding;
  int spacing;
  bool isTurned;
  int samples, channels;
  /// How many strips cover a sample, and the rows of each.
  Extent strips;
  int stripRows;
  /// The threads of each channel.
  int parts;
};

/// `Width` columns of one channel of one sample, with zeros outside the image.
template <typename T, int Width>
class Columns {
public:
  __device__ Columns(T *plane, Extent size, int channels, int first, int spacing = 1)
      : plane(plane), size(size), channels(channels), first(first), shift(spacing - 1) {}

  __device__ bool hasRow(int row) const { return has(row, size.rows); }

  __device__ Pack<float, Width> read(int row) const {
    Pack<std::remove_const_t<T>, Width> values{};
    forEachInRow(row, [&](int i, T *element) { values[i] = *element; });
    return convert<float>(values);
  }

  __device__ void write(int row, const Pack<float, Width> &values) const {
    forEachInRow(row, [&](int i, T *element) { *element = static_cast<T>(values[i]); });
  }

private:
  __device__ bool has(int position, int end) const {
    return (position & shift) == 0 &&
           static_cast<unsigned>(position >> shift) < static_cast<unsigned>(end);
  }

  template <typename Visit>
  __device__ __forceinline__ void forEachInRow(int row, Visit visit) const {
    T *start = plane + (row >> shift) * size.columns * channels;
    unrolled<Width>([&](int i) {
      if (has(first + i, size.columns))
        visit(i, start + ((first + i) >> shift) * channels);
    });
  }

  T *plane;
  Extent size;
  int channels, first, shift;
};

/// A window of `Size` by `Size`, moved by `Stride`.
template <typename T, int Size, int Stride>
struct Walk {
  /// The columns of the input in a strip, and how many rows of the output read one of its rows.
  static constexpr int kPatch = (kStrip - 1) * Stride + Size;
  static constexpr int kDepth = (Size + Stride - 1) / Stride;

  __device__ explicit Walk(const Shape &s)
      : s(s), thread(static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x)),
        channel(thread % s.channels), part(thread / s.channels) {}

  /// `open[m]` belongs to the row of the output `m` above the newest. `begin` gives a row's first
  /// value, `meet(x, y, tap)` gets each input with each output and tap, and `end` the last value.
  template <typename Output, typename Begin, typename Meet, typename End>
  __device__ __forceinline__ void run(const T *input, Output *output, Begin begin, Meet meet,
                                      End end) {
    int strips = s.strips.rows * s.strips.columns;
    for (int strip = part; part < s.parts && strip < s.samples * strips; strip += s.parts) {
      gpipe_int sample = strip / strips;
      int column = strip % s.strips.columns * kStrip;
      int top = strip % strips / s.strips.columns * s.stripRows;
      int bottom = gpipe::cuda::minimum(top + s.stripRows, s.output.rows);
      auto planeOf = [&](auto *tensor, Extent size) {
        return tensor + sample * (size.rows * size.columns * s.channels) + channel;
      };
      Columns<const T, kPatch> x(planeOf(input, s.input), s.input, s.channels,
                                 column * Stride - s.padding.columns, s.spacing);
      Columns<Output, kStrip> y(planeOf(output, s.output), s.output, s.channels, column);
      Pack<float, kStrip> open[kDepth] = {};
#pragma unroll 1
      for (int row = top; row < bottom + kDepth - 1; ++row) {
        unrolled<kDepth - 1>([&](int m) { open[kDepth - 1 - m] = open[kDepth - 2 - m]; });
        open[0] = row < bottom ? begin(y, row) : Pack<float, kStrip>{};
        unrolled<Stride>([&](int first) {
          if (int from = row * Stride + first - s.padding.rows; x.hasRow(from))
            meetRow(x.read(from), open, first, meet);
        });
        if (row - top >= kDepth - 1)
          end(y, row - (kDepth - 1), open[kDepth - 1]);
      }
    }
  }

  /// `first` is the row of the filter that it meets in the newest row of the output.
  template <typename Meet>
  __device__ __forceinline__ void meetRow(const Pack<float, kPatch> &x, Pack<float, kStrip> *open,
                                          int first, Meet meet) {
    unrolled<Size>([&](int v) {
      unrolled<kDepth>([&](int m) {
        if (int u = first + m * Stride; u < Size)
          unrolled<kStrip>([&](int i) { meet(x[i * Stride + v], open[m][i], taps[u * Size + v]); });
      });
    });
  }

  const Shape &s;
  int thread, channel, part;
  float taps[Size * Size] = {};
};

template <typename T, int Size, int Stride>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    convolve(const T *__restrict__ input, const T *__restrict__ filter, T *__restrict__ output,
             Shape s) {
  constexpr int kTaps = Size * Size;
  Walk<T, Size, Stride> walk(s);
  unrolled<kTaps>([&](int tap) {
    walk.taps[tap] =
        static_cast<float>(filter[walk.channel * kTaps + (s.isTurned ? kTaps - 1 - tap : tap)]);
  });
  walk.run(
      input, output, [](const auto &, int) { return Pack<float, kStrip>{}; },
      [](float x, float &y, float tap) { y += x * tap; },
      [](const auto &y, int row, const auto &sums) { y.write(row, sums); });
}

/// Leaves sums of [parts, taps, channels].
template <typename T, int Size, int Stride>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    filterGradParts(const T *__restrict__ input, const T *__restrict__ gradient,
                    float *__restrict__ parts, Shape s) {
  Walk<T, Size, Stride> walk(s);
  walk.run(
      input, gradient, [](const auto &dy, int row) { return dy.read(row); },
      [](float x, float dy, float &tap) { tap += x * dy; }, [](const auto &, int, const auto &) {});
  if (walk.part < s.parts)
    unrolled<Size * Size>([&](int tap) {
      parts[(walk.part * Size * Size + tap) * s.channels + walk.channel] = walk.taps[tap];
    });
}

/// A block adds up as many elements of the filter as a warp has threads.
template <typename T>
__global__ void addParts(const float *__restrict__ parts, T *__restrict__ filter, int taps,
                         Shape s) {
  int element = static_cast<int>(blockIdx.x * kWarpThreads + threadIdx.x % kWarpThreads);
  int elements = taps * s.channels;
  Pack<float, 1> total{};
#pragma unroll 8
  for (int part = static_cast<int>(threadIdx.x) / kWarpThreads;
       part < (element < elements ? s.parts : 0); part += kBlockThreads / kWarpThreads)
    total[0] += parts[part * elements + element];
  gpipe::cuda::reduceColumns<kWarpThreads, float, gpipe::cuda::sum>(total);
  if (threadIdx.x < kWarpThreads && element < elements)
    filter[element % s.channels * taps + element / s.channels] = static_cast<T>(total[0]);
}

/// Square windows of 3 or 5 with a stride of 1 or 2, or of 7 with a stride of 1.
bool hasKernel(const gpipe_window &w) {
  gpipe_int size = w.size[2], stride = w.strides[2];
  bool isUsual = ((size == 3 || size == 5) && stride <= 2) || (size == 7 && stride == 1);
  // Tiles, and offsets within a sample, are counted in 32 bits.
  gpipe_int pixels = (w.input[1] + 2 * w.padding[1] + 16) * (w.input[2] + 2 * w.padding[2] + 16);
  return isUsual && w.spatial_axes == 2 && w.size[1] == size && w.strides[1] == stride &&
         w.dilations[1] == 1 && w.dilations[2] == 1 && w.groups > 1 && w.groups <= 1 << 16 &&
         w.input_channels == w.groups && w.output_channels == w.groups && w.samples > 0 &&
         pixels * std::max(w.groups, w.samples) <= INT32_MAX;
}

int divideUp(gpipe_int total, gpipe_int each) {
  return static_cast<int>((total + each - 1) / each);
}

Shape shapeOf(const gpipe_routine &routine, gpipe_int mostParts) {
  const gpipe_window &w = routine.window;
  auto extentOf = [](const gpipe_int *axes) {
    return Extent{static_cast<int>(axes[1]), static_cast<int>(axes[2])};
  };
  Shape s{extentOf(w.input),           extentOf(w.output),        extentOf(w.padding), 1, false,
          static_cast<int>(w.samples), static_cast<int>(w.groups)};
  if (routine.function == GPIPE_CONV_INPUT_GRAD) {
    std::swap(s.input, s.output);
    int last = static_cast<int>(w.size[2]) - 1;
    s.padding = {last - s.padding.rows, last - s.padding.columns};
    s.spacing = static_cast<int>(w.strides[2]);
    s.isTurned = true;
  }
  // Strips that are cut across read some rows twice, so only idle threads are a reason.
  s.strips.columns = divideUp(s.output.columns, kStrip);
  gpipe_int across = w.samples * s.strips.columns;
  s.stripRows =
      std::max(divideUp(s.output.rows, std::max<gpipe_int>(mostParts / across, 1)), kStrip);
  s.strips.rows = divideUp(s.output.rows, s.stripRows);
  s.parts = divideUp(across * s.strips.rows, divideUp(across * s.strips.rows, mostParts));
  return s;
}

template <typename T, int Size, int Stride>
Routine prepare(cudaStream_t stream, const gpipe_routine &routine, size_t workspaceLimit) {
  gpipe_int channels = routine.window.groups, elements = channels * Size * Size;
  // The largest window is bound by arithmetic, and fills a large GPU once. The others need more
  // threads to keep its memory busy.
  constexpr gpipe_int kBlocks = Size == 7 ? 128 * kResidentBlocks : 2048;
  gpipe_int mostParts = std::max<gpipe_int>(kBlocks * kThreads / channels, 1);
  if (routine.function != GPIPE_CONV_FILTER_GRAD) {
    Shape s = shapeOf(routine, mostParts);
    auto launch = loadKernel(s.isTurned ? &convolve<T, Size, 1> : &convolve<T, Size, Stride>,
                             s.parts * channels, stream, kThreads);
    return {[=](void *const *buffers, std::byte *) {
              launch(Buffer{buffers[0]}, Buffer{buffers[1]}, Buffer{buffers[2]}, s);
            },
            0, "depthwise"};
  }
  size_t partBytes = elements * sizeof(float);
  Shape s = shapeOf(routine, std::clamp<size_t>(workspaceLimit / partBytes, 1, mostParts));
  auto sum = loadKernel(filterGradParts<T, Size, Stride>, s.parts * channels, stream, kThreads);
  auto add =
      loadKernel(addParts<T>, gpipe_int{divideUp(elements, kWarpThreads)} * kBlockThreads, stream);
  return {[=](void *const *buffers, std::byte *workspace) {
            sum(Buffer{buffers[0]}, Buffer{buffers[1]}, Buffer{workspace}, s);
            add(Buffer{workspace}, Buffer{buffers[2]}, Size * Size, s);
          },
          s.parts * partBytes, "depthwise", 2};
}

} // namespace

std::optional<Routine> prepareDepthwise(cudaStream_t stream, const gpipe_routine &routine,
                                        size_t workspaceLimit) {
  const gpipe_window &w = routine.window;
  if (!hasKernel(w))
    return std::nullopt;
  Routine prepared = withFloat(typeOfResult(routine), [&]<typename T>(T) {
    constexpr std::array kKernels{prepare<T, 3, 1>, prepare<T, 3, 2>, prepare<T, 5, 1>,
                                  prepare<T, 5, 2>, prepare<T, 7, 1>};
    return kKernels.at(w.size[2] + w.strides[2] - 4)(stream, routine, workspaceLimit);
  });
  return prepared.workspaceBytes <= workspaceLimit ? std::optional(prepared) : std::nullopt;
}

} // namespace gpipe::runtime::cuda
