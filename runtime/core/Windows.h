// Sliding-window geometry, for the targets' hand-written kernels.

#pragma once

#include "formats/Error.h"
#include "gpipe/program.h"

#include <bit>
#include <cstdint>
#include <utility>

#ifdef __CUDACC__
#define GPIPE_ANYWHERE __host__ __device__
#else
#define GPIPE_ANYWHERE
#endif

namespace gpipe::runtime {

/// Divides numbers from 0 to 2^31 - 1 by a multiplication and a shift, since a GPU takes twenty
/// instructions for a division.
class Divisor {
public:
  Divisor() = default;
  explicit Divisor(int divisor)
      : shift(31 + std::bit_width(static_cast<uint32_t>(divisor > 0 ? divisor - 1 : 0))),
        factor(divisor > 0 ? static_cast<uint32_t>(((uint64_t{1} << shift) - 1) / divisor + 1)
                           : 0) {}

  GPIPE_ANYWHERE friend int operator/(int dividend, Divisor d) {
    return static_cast<int>(uint64_t{d.factor} * static_cast<uint32_t>(dividend) >> d.shift);
  }

private:
  uint32_t shift = 0, factor = 0;
};

/// How a window slides over one image. Positions count the image's pixels, and taps count the
/// window's, both in row-major order. They take 32 bits, which a GPU divides much faster than 64.
struct Window {
  explicit Window(const gpipe_window &w)
      : inputPixels(narrow(w.input[0] * w.input[1] * w.input[2])),
        outputPixels(narrow(w.output[0] * w.output[1] * w.output[2])),
        taps(narrow(w.size[0] * w.size[1] * w.size[2])) {
    for (int i = 0; i < 3; ++i) {
      // No coordinate is larger than this.
      narrow(w.input[i] + w.padding[i] + w.output[i] * w.strides[i] + w.size[i] * w.dilations[i]);
      axes[i] = {narrow(w.input[i]),   narrow(w.output[i]),    narrow(w.size[i]),
                 narrow(w.strides[i]), narrow(w.dilations[i]), narrow(w.padding[i])};
      axes[i].byInput = Divisor(axes[i].input);
      axes[i].byOutput = Divisor(axes[i].output);
      axes[i].byStride = Divisor(axes[i].stride);
    }
  }

  /// Calls `visit(input, tap)` with each input position that `output` reads, in order.
  template <typename Visit>
  GPIPE_ANYWHERE void forEachTap(int output, Visit visit) const {
    int row = output / axes[2].byOutput, plane = row / axes[1].byOutput;
    axes[0].forEachTap(plane, [&](int z, int i) {
      axes[1].forEachTap(row - plane * axes[1].output, [&](int y, int j) {
        axes[2].forEachTap(output - row * axes[2].output, [&](int x, int k) {
          visit((z * axes[1].input + y) * axes[2].input + x, tapAt(i, j, k));
        });
      });
    });
  }

  /// Calls `visit(output, tap)` with each output position that reads `input`, in order.
  template <typename Visit>
  GPIPE_ANYWHERE void forEachReader(int input, Visit visit) const {
    int row = input / axes[2].byInput, plane = row / axes[1].byInput;
    axes[0].forEachReader(plane, [&](int z, int i) {
      axes[1].forEachReader(row - plane * axes[1].input, [&](int y, int j) {
        axes[2].forEachReader(input - row * axes[2].input, [&](int x, int k) {
          visit((z * axes[1].output + y) * axes[2].output + x, tapAt(i, j, k));
        });
      });
    });
  }

  /// The window that has only one of this window's taps.
  GPIPE_ANYWHERE Window onlyTap(int tap) const {
    Window single = *this;
    single.taps = 1;
    for (int i = 2; i >= 0; tap /= axes[i--].size) {
      single.axes[i].padding -= tap % axes[i].size * axes[i].dilation;
      single.axes[i].size = 1;
    }
    return single;
  }

  int inputPixels, outputPixels, taps;

private:
  struct Axis {
    int input, output, size, stride, dilation, padding;
    Divisor byInput, byOutput, byStride;

    template <typename Visit>
    GPIPE_ANYWHERE void forEachTap(int at, Visit visit) const {
      for (int tap = 0, read = at * stride - padding; tap < size; ++tap, read += dilation)
        if (read >= 0 && read < input)
          visit(read, tap);
    }

    template <typename Visit>
    GPIPE_ANYWHERE void forEachReader(int at, Visit visit) const {
      int padded = at + padding, beyond = padded - (size - 1) * dilation;
      int reader = beyond <= 0 ? 0 : (beyond + stride - 1) / byStride;
      for (int offset = padded - reader * stride; offset >= 0 && reader < output;
           ++reader, offset -= stride)
        if (int tap = dilation == 1 ? offset : offset / dilation; tap * dilation == offset)
          visit(reader, tap);
    }
  };

  static int narrow(gpipe_int pixels) {
    if (!std::in_range<int>(pixels))
      throw Error("an image or a window spans ", pixels, " pixels, and the limit is 2^31 - 1");
    return static_cast<int>(pixels);
  }

  GPIPE_ANYWHERE int tapAt(int i, int j, int k) const {
    return (i * axes[1].size + j) * axes[2].size + k;
  }

  Axis axes[3];
};

/// Whether `value` replaces `best` as a window's maximum. The first of equals stays, and NaN wins.
GPIPE_ANYWHERE inline bool beats(float value, float best) { return value > best || value != value; }

} // namespace gpipe::runtime
