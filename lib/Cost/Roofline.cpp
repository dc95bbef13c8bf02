#include "gpipe/Cost/Roofline.h"

#include <algorithm>

namespace gpipe {

std::optional<Roofline> Roofline::nominal(std::string_view device) {
  if (device == "cpu")
    return Roofline{.contractionRate = 60e3,
                    .pointwiseRate = 20e3,
                    .memoryRate = 10e3,
                    .launchTime = 1,
                    .linkRate = 10e3,
                    .linkLatency = 10};
  // About an A100 in float32, on PCIe 4.
  if (device == "gpu")
    return Roofline{.contractionRate = 19e6,
                    .pointwiseRate = 10e6,
                    .memoryRate = 1.5e6,
                    .launchTime = 4,
                    .linkRate = 25e3,
                    .linkLatency = 10};
  return std::nullopt;
}

double Roofline::routineTime(double contractionFlops, double pointwiseOps, double bytes) const {
  double arithmetic = contractionFlops / contractionRate + pointwiseOps / pointwiseRate;
  return launchTime + std::max(arithmetic, bytes / memoryRate);
}

double Roofline::transferTime(double bytes) const {
  return bytes == 0 ? 0 : linkLatency + bytes / linkRate;
}

} // namespace gpipe
