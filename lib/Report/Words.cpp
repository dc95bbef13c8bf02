#include "Report/Words.h"

#include "formats/Error.h"

#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using llvm::formatv;

namespace gpipe {
namespace {

std::string describe(const PlanSummary::Tensors &tensors) {
  if (tensors.names.empty())
    return "none";
  constexpr size_t kNamesShown = 3;
  llvm::ArrayRef<std::string> names = tensors.names;
  return concat(formatCount(std::ssize(names), "tensor", "tensors"), " of ",
                formatCount(tensors.elements, "value", "values"), ": ",
                join(names.take_front(kNamesShown), quoteName),
                names.size() > kNamesShown ? concat(" and ", names.size() - kNamesShown, " more")
                                           : "");
}

/// The alternative with the least `figure`, if at least two have one.
template <typename Figure>
const Alternative *bestOf(llvm::ArrayRef<Alternative> alternatives, Figure figure) {
  const Alternative *best = nullptr;
  int rivals = 0;
  for (const Alternative &alternative : alternatives)
    if (std::optional<double> value = figure(alternative)) {
      ++rivals;
      if (!best || value < figure(*best))
        best = &alternative;
    }
  return rivals > 1 ? best : nullptr;
}

} // namespace

std::string formatMemory(const PlanSummary::Stage &stage) {
  std::string peak = formatSize(stage.memory.total()), cap = formatSize(stage.capBytes);
  if (stage.capBytes == 0)
    return peak;
  auto [number, unit] = llvm::StringRef(peak).split(' ');
  return concat(unit == llvm::StringRef(cap).split(' ').second ? number.str() : peak, "/", cap);
}

std::string describeDevices(const PlanSummary &plan) {
  std::vector<std::pair<int, std::string>> groups;
  for (const PlanSummary::Stage &stage : plan.stages) {
    auto found = llvm::find(llvm::make_second_range(groups), stage.device).getCurrent();
    (found == groups.end() ? groups.emplace_back(0, stage.device) : *found).first +=
        plan.ranksOfStage();
  }
  return join(groups, [](const auto &group) { return concat(group.first, "x", group.second); });
}

std::string describePlan(const PlanSummary &plan) {
  bool isReplicated = plan.replicas > 1;
  std::string text = formatv("{0} on {1}{2}, with a batch of {3} in {4} of {5}{6}",
                             plan.trains ? "Training" : "Inference",
                             isReplicated ? concat(plan.replicas, " replicas of ") : "",
                             formatCount(std::ssize(plan.stages), "stage", "stages"), plan.batch,
                             formatCount(plan.microBatches, "micro-batch", "micro-batches"),
                             plan.microBatchSize, isReplicated ? " a replica" : "");
  for (auto [axis, ranks] : {std::pair{"tensor", plan.tensorParallel},
                             {"context", plan.contextParallel},
                             {"expert", plan.expertParallel}})
    text += ranks > 1 ? concat(", ", axis, " parallel ", ranks) : "";
  text += concat(plan.shardsWeights ? ", sharded weights" : "",
                 plan.splitsVocabulary ? ", split vocabulary" : "");
  if (plan.trains)
    text += ", schedule " + plan.schedule;
  if (plan.trains && !plan.recompute.empty())
    text += ", recompute " + plan.recompute;
  return text;
}

std::vector<std::string> describeRates(const PlanSummary &plan) {
  std::string peak = formatv("{0} of the devices' peak in {1}.", formatPercent(plan.shareOfPeak()),
                             plan.precision);
  if (plan.length == 0)
    return {"Predicted rate: " + peak};
  std::string lengths = concat("Samples have ", formatCount(plan.length, "token", "tokens"));
  if (plan.meanLength < static_cast<double>(plan.length))
    lengths +=
        formatv(", of which {0} are real on average in the example", formatNumber(plan.meanLength));
  return {formatv("Predicted rate: {0} tokens a second, at {1}",
                  formatNumber(plan.tokensPerSecond()), peak),
          lengths + (plan.skipsPadding ? ". Padding is skipped." : ". Padding is computed.")};
}

std::vector<std::string> describeGeneration(const PlanSummary &plan) {
  if (!plan.generation)
    return {};
  const PlanSummary::Generation &own = *plan.generation;
  return {
      formatv("Generation: up to {0} in flight, of up to {1} each. The cache holds {2} tokens, and "
              "takes up to {3} on a rank, which then has up to {4} in use.",
              formatCount(own.requests, "request", "requests"),
              formatCount(own.context, "token", "tokens"),
              formatNumber(static_cast<double>(own.cacheTokens)),
              formatSize(*llvm::max_element(own.cacheBytes)),
              formatSize(*llvm::max_element(own.peakBytes))),
      formatv(
          "Predicted after a prompt of {0}: the first token in {1}, and then {2} tokens a second, "
          "or {3} in all for {4}.",
          formatCount(own.promptTokens, "token", "tokens"), formatDuration(own.firstTokenUs),
          formatNumber(own.tokensPerSecond), formatNumber(own.busyTokensPerSecond),
          formatCount(own.busyRequests, "request", "requests"))};
}

std::vector<std::string> describeTensors(const PlanSummary &plan) {
  std::vector<std::string> lines;
  if (plan.trains)
    lines = {"Trained: " + describe(plan.trained), "Frozen: " + describe(plan.frozen)};
  if (!plan.runningStatistics.names.empty())
    lines.push_back("Running statistics: " + describe(plan.runningStatistics));
  return lines;
}

std::vector<std::string> describeTraffic(const PlanSummary &plan) {
  int64_t launches = 0, moved = 0, offloaded = 0, mostOffloaded = 0;
  double collectiveUs = 0;
  for (const PlanSummary::Stage &stage : plan.stages) {
    collectiveUs = std::max(collectiveUs, stage.collectiveUs);
    launches += stage.launches;
    moved += stage.movedBytes;
    offloaded += stage.hostBytes;
    mostOffloaded = std::max(mostOffloaded, stage.hostBytes);
  }
  std::vector<std::string> lines{
      formatv("{0} makes {1}, which move {2}.",
              plan.ranksOfStage() > plan.replicas ? "In a step, one rank from each stage"
              : plan.replicas > 1                 ? "A replica's step"
                                                  : "A step",
              formatCount(launches, "launch", "launches"), formatSize(moved))};
  if (const auto &busiest =
          *std::ranges::max_element(plan.stages, {}, &PlanSummary::Stage::launchedCollectiveUs);
      busiest.collectiveBytes > 0)
    lines.push_back(formatv("A rank's passes have collectives of up to {0} in a step, which are "
                            "predicted to hold it up for {1}.",
                            formatSize(busiest.collectiveBytes),
                            formatDuration(busiest.launchedCollectiveUs)));
  if (plan.replicas * plan.contextParallel > 1 && plan.trains && !plan.shardsWeights)
    lines.push_back(formatv(
        "Replicas {0} gradients in {1}{2}, which is predicted to hold a stage up for at most {3}.",
        plan.shardsOptimizer ? "reduce-scatter" : "all-reduce", plan.reducesInBf16 ? "bf16" : "f32",
        plan.shardsOptimizer ? " and all-gather weights" : "", formatDuration(collectiveUs)));
  if (offloaded > 0)
    lines.push_back(formatv("Optimizer state in host memory: {0} (at most {1} a stage).",
                            formatSize(offloaded), formatSize(mostOffloaded)));
  return lines;
}

const PlanSummary::Stage &fullestStage(const PlanSummary &plan) {
  return *std::ranges::max_element(plan.stages, {}, [](const PlanSummary::Stage &stage) {
    return static_cast<double>(stage.memory.total()) /
           static_cast<double>(std::max<int64_t>(stage.capBytes, 1));
  });
}

Comparison::Comparison(llvm::ArrayRef<Alternative> alternatives)
    : heading{"devices", "schedule", "step", "samples/s", "bubble", "memory"} {
  if (llvm::any_of(alternatives,
                   [](const Alternative &x) { return x.plan && x.plan->replicas > 1; }))
    verdicts.emplace_back("After a schedule, x2 stands for two replicas.");
  if (llvm::any_of(alternatives, [](const Alternative &x) {
        return x.plan && x.plan->ranksOfStage() > x.plan->replicas;
      }))
    verdicts.emplace_back("After a schedule, /2 stands for two ranks that share each op.");
  auto price = std::mem_fn(&Alternative::pricePerMillionSamples);
  bool hasPrices = llvm::any_of(alternatives, price);
  if (hasPrices)
    llvm::append_values(heading, "price/h", "price/1M samples");

  // Batches may differ, so it is a sample's time that counts.
  auto pace = [](const Alternative &alternative) {
    return alternative.plan ? std::optional(-alternative.plan->samplesPerSecond()) : std::nullopt;
  };
  if (const Alternative *fastest = bestOf(alternatives, pace))
    verdicts.push_back(concat("Predicted fastest: ", printable(fastest->devices), "."));
  if (const Alternative *cheapest = bestOf(alternatives, price))
    verdicts.push_back(concat("Predicted cheapest a sample: ", printable(cheapest->devices), "."));

  for (const Alternative &alternative : alternatives) {
    if (!alternative.plan) {
      rows.push_back({alternative.devices, "no plan"});
      verdicts.push_back(concat("No plan for ", printable(alternative.devices), ": ",
                                alternative.failure,
                                alternative.failure.ends_with('.') ? "" : "."));
      continue;
    }
    const PlanSummary &plan = *alternative.plan;
    std::string schedule = plan.trains ? plan.schedule : "-";
    if (plan.replicas > 1)
      schedule += concat(" x", plan.replicas);
    if (plan.ranksOfStage() > plan.replicas)
      schedule += concat(" /", plan.ranksOfStage() / plan.replicas);
    Row &row = rows.emplace_back(Row{alternative.devices, schedule, formatDuration(plan.stepUs),
                                     formatNumber(plan.samplesPerSecond()),
                                     formatPercent(plan.bubble), formatMemory(fullestStage(plan))});
    if (std::optional<double> perMillion = price(alternative))
      llvm::append_values(row, formatv("{0:F2}", alternative.pricePerHour).str(),
                          formatNumber(*perMillion));
    row.resize(heading.size(), "-");
  }
}

} // namespace gpipe
