// The figures, names and sentences that the terminal and the page share.

#pragma once

#include "Report/PlanSummary.h"
#include "Support/Format.h"

#include "llvm/ADT/StringRef.h"

namespace gpipe {

/// As in "61.2/79.2 GiB".
std::string formatMemory(const PlanSummary::Stage &stage);

/// As in "2xA100, 2xL4".
std::string describeDevices(const PlanSummary &plan);
/// What runs, on how many stages, with which batch and schedule.
std::string describePlan(const PlanSummary &plan);
/// How long the samples are, if they are sequences, and how fast the devices are used.
std::vector<std::string> describeRates(const PlanSummary &plan);

/// What generation holds, and how fast it should be. Empty for a program without it.
std::vector<std::string> describeGeneration(const PlanSummary &plan);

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
