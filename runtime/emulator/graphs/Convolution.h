// The arithmetic of cuDNN's three convolutions, over channels-last floats.

#pragma once

#include "emulator/libraries/Numerics.h"

#include <array>
#include <vector>

namespace gpipe::emulator::graphs {

/// Three spatial axes; a 2-D shape has a first one of size 1.
using Extents = std::array<int64_t, 3>;

/// Images are [count, extents..., channels], and so are filters.
struct Stack {
  int64_t count = 0, channels = 0;
  Extents extents{};

  int64_t pixels() const { return extents[0] * extents[1] * extents[2]; }
  int64_t size() const { return count * pixels() * channels; }
};

/// The three visit the same products, and differ in which tensor they add them to.
struct Convolution {
  enum Result : uint8_t { Input, Weights, Output };

  bool hasFittingShapes() const;
  /// Takes the other two, in the order of `Result`. `firstTap` decides the order of the sums.
  std::vector<float> run(std::vector<float> first, std::vector<float> second,
                         int64_t firstTap) const;

  Result result = Output;
  Stack input, filter, output;
  Extents padding{}, strides{}, dilations{};

private:
  int64_t groups() const { return input.channels / filter.channels; }
  int64_t pixelUnder(int64_t pixel, int64_t tap) const;
  void addProducts(int64_t pixels, Rows x, Rows w, Rows y) const;
  void addTap(int64_t tap, float *x, Rows w, float *y) const;
};

} // namespace gpipe::emulator::graphs
