// Measures a rank's share of the gradient's norm, for clipping.

#pragma once

#include "core/Device.h"
#include "core/Program.h"

#include <map>

namespace gpipe::runtime {

/// By weight. Adding them up in this order gives the same bits wherever the weights lie.
using SquaredNorms = std::map<std::string_view, double>;

class GradientMeter {
public:
  /// `frames` are those of the rank's update. Of the ranks that hold a part, only the first
  /// measures it.
  GradientMeter(const gpipe_pipeline &pipeline, int rank, char *const *frames, Platform &platform);

  void measure(Device &device) const;
  /// For when the device has finished that.
  void addTo(SquaredNorms &norms) const;

private:
  struct Gradient {
    std::string_view weight;
    size_t elements;
    std::span<const float *> terms;
    std::span<float> parts;
  };

  std::vector<Gradient> gradients;
  /// In host memory, which the device reads and writes in place.
  Memory terms, parts;
};

} // namespace gpipe::runtime
