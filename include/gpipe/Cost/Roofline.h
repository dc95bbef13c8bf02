// Predicts time from a device's peak rates.

#pragma once

#include <optional>
#include <string_view>

namespace gpipe {

/// Rates are in units a microsecond, and times in microseconds.
struct Roofline {
  double contractionRate, pointwiseRate, memoryRate, launchTime;
  double linkRate, linkLatency;

  /// Round figures for one "cpu" core or one "gpu". Their ratios decide the cuts; the times that
  /// they give are rough.
  static std::optional<Roofline> nominal(std::string_view device);

  /// A launch is bound by its arithmetic or by its memory traffic, whichever takes longer.
  double routineTime(double contractionFlops, double pointwiseOps, double bytes) const;
  double transferTime(double bytes) const;
};

} // namespace gpipe
