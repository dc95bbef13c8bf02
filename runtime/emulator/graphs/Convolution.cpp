#include "emulator/graphs/Convolution.h"

namespace gpipe::emulator::graphs {

bool Convolution::hasFittingShapes() const {
  for (size_t axis = 0; axis < 3; ++axis) {
    int64_t span = (filter.extents[axis] - 1) * dilations[axis] + 1;
    if (output.extents[axis] !=
        (input.extents[axis] + 2 * padding[axis] - span) / strides[axis] + 1)
      return false;
  }
  return input.count == output.count && filter.count == output.channels &&
         input.channels % filter.channels == 0 && output.channels % groups() == 0;
}

/// The input pixel under one tap of one output pixel's window, or -1 in the padding.
int64_t Convolution::pixelUnder(int64_t pixel, int64_t tap) const {
  int64_t position = 0, scale = 1;
  for (size_t axis = 3; axis-- > 0;) {
    int64_t at = pixel % output.extents[axis] * strides[axis] - padding[axis] +
                 tap % filter.extents[axis] * dilations[axis];
    if (at < 0 || at >= input.extents[axis])
      return -1;
    position += at * scale;
    scale *= input.extents[axis];
    pixel /= output.extents[axis];
    tap /= filter.extents[axis];
  }
  return position + pixel * scale; // What is left of `pixel` is the sample.
}

/// Adds the products of one tap and group, for `pixels` whose channels are rows of `x` and `y`.
/// For `Output`, the rows of `w` are the input channels, and otherwise the output channels.
void Convolution::addProducts(int64_t pixels, Rows x, Rows w, Rows y) const {
  int64_t inputs = filter.channels, outputs = output.channels / groups();
  if (result == Output)
    addProduct(pixels, outputs, inputs, x, false, w, y);
  else if (result == Input)
    addProduct(pixels, inputs, outputs, y, false, w, x);
  else
    addProduct(outputs, inputs, pixels, y, true, x, w);
}

/// Each tap meets each row of the output in a run of evenly spaced input pixels.
void Convolution::addTap(int64_t tap, float *x, Rows w, float *y) const {
  int64_t width = output.extents[2], outputs = output.channels / groups();
  for (int64_t row = 0; row < output.size() / output.channels; row += width) {
    int64_t first = row, end = row + width;
    while (first < end && pixelUnder(first, tap) < 0)
      ++first;
    while (first < end && pixelUnder(end - 1, tap) < 0)
      --end;
    int64_t source = pixelUnder(first, tap);
    for (int64_t group = 0; group < groups() && first < end; ++group)
      addProducts(
          end - first,
          {x + source * input.channels + group * filter.channels, strides[2] * input.channels},
          {result == Output ? w[tap * filter.channels] + group * outputs
                            : w[group * outputs] + tap * filter.channels,
           w.leading},
          {y + first * output.channels + group * outputs, output.channels});
  }
}

std::vector<float> Convolution::run(std::vector<float> first, std::vector<float> second,
                                    int64_t firstTap) const {
  std::array<std::vector<float>, 3> values;
  values[result == Input ? Weights : Input] = std::move(first);
  values[result == Output ? Weights : Output] = std::move(second);
  values[result].resize(std::array{input, filter, output}[result].size());
  int64_t taps = filter.pixels();
  Rows w{values[Weights].data(), taps * filter.channels};
  if (result == Output) {
    std::vector<float> stored = values[Weights];
    transpose(filter.count, w.leading, {stored.data(), w.leading}, {w.start, filter.count});
    w.leading = filter.count;
  }
  for (int64_t tap = firstTap; tap < firstTap + taps; ++tap)
    addTap(tap % taps, values[Input].data(), w, values[Output].data());
  return std::move(values[result]);
}

} // namespace gpipe::emulator::graphs
