#include "core/GradientMeter.h"

#include <algorithm>
#include <numeric>

namespace gpipe::runtime {

static size_t elementsOf(const gpipe_gradient &gradient) {
  return gradient.accumulators.items[0].bytes / sizeof(float);
}

/// Enough to fill a large GPU. It follows from the size alone, and so does the order of the
/// accumulator.
static size_t partsOf(const gpipe_gradient &gradient) {
  return std::clamp<size_t>(elementsOf(gradient) / 4096, 1, 512);
}

GradientMeter::GradientMeter(const gpipe_pipeline &pipeline, int rank, char *const *frames,
                             Platform &platform) {
  std::vector<gpipe_gradient> own;
  std::ranges::copy_if(items(tablesOf(pipeline, rank).gradients), std::back_inserter(own),
                       [&](const gpipe_gradient &gradient) {
                         return positionIn(pipeline.mesh, rank, gradient.holders) == 0;
                       });
  size_t termCount = 0, partCount = 0;
  for (const gpipe_gradient &gradient : own) {
    termCount += gradient.accumulators.count;
    partCount += partsOf(gradient);
  }
  terms = platform.allocateHost(termCount * sizeof(float *));
  parts = platform.allocateHost(partCount * sizeof(float));

  auto *term = reinterpret_cast<const float **>(terms.get());
  auto *part = reinterpret_cast<float *>(parts.get());
  for (const gpipe_gradient &gradient : own) {
    gradients.push_back({gradient.weight, elementsOf(gradient),
                         std::span(term, gradient.accumulators.count),
                         std::span(part, partsOf(gradient))});
    for (const gpipe_buffer &accumulator : items(gradient.accumulators))
      *term++ = reinterpret_cast<const float *>(
          locate(accumulator, frames, positionsOf(pipeline.mesh, rank)).data());
    part += partsOf(gradient);
  }
}

void GradientMeter::measure(Device &device) const {
  for (const Gradient &gradient : gradients)
    device.sumSquares(gradient.terms, gradient.elements, gradient.parts);
}

void GradientMeter::addTo(SquaredNorms &norms) const {
  for (const Gradient &gradient : gradients)
    norms[gradient.weight] += std::accumulate(gradient.parts.begin(), gradient.parts.end(), 0.0);
}

} // namespace gpipe::runtime
