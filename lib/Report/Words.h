// The figures, names and sentences that the terminal and the page share.

#pragma once

#include "gpipe/Report/Plan.h"

#include "llvm/ADT/StringRef.h"

namespace gpipe {

/// Spells out, as in `\x1b`, the bytes of whatever is not a visible character in UTF-8.
std::string printable(llvm::StringRef text);
std::string quoteName(llvm::StringRef name);

/// A round time goes without trailing zeros.
std::string formatDuration(double microseconds, bool isRound = false);
std::string formatSize(int64_t bytes);
/// Rounded up, by at most a hundredth.
std::string formatSizeAtLeast(int64_t bytes);
std::string formatPercent(double share);
/// With at least three significant digits.
std::string formatNumber(double value);
std::string formatCount(int64_t number, llvm::StringRef one, llvm::StringRef many);
/// As in "61.2/79.2 GiB".
std::string formatMemory(const PlanSummary::Stage &stage);

/// As in "2xA100, 2xL4".
std::string describeDevices(const PlanSummary &plan);
/// What runs, on how many stages, with which batch and schedule.
std::string describePlan(const PlanSummary &plan);
/// Which tensors train, and what a step launches and offloads: a line each.
std::vector<std::string> describeTensors(const PlanSummary &plan);
std::vector<std::string> describeTraffic(const PlanSummary &plan);

/// The stage with the least room under its cap or, without caps, the largest.
const PlanSummary::Stage &fullestStage(const PlanSummary &plan);

struct Comparison {
  using Row = std::vector<std::string>;

  explicit Comparison(llvm::ArrayRef<Alternative> alternatives);

  Row heading;
  /// One for each alternative. Without a plan, it has only the devices and a remark.
  std::vector<Row> rows;
  /// Which is fastest and cheapest, and why others do not fit.
  std::vector<std::string> verdicts;
};

} // namespace gpipe
