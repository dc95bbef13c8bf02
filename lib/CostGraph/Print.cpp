#include "CostGraph/ProfiledGraph.h"
#include "Support/Format.h"
#include "Support/PlanVersion.h"

#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"

#include <nlohmann/json.hpp>

using llvm::formatv;

namespace gpipe {

static double loadOf(const ProfiledPlan::Stage &stage) {
  return stage.forward + stage.backward + stage.transfers;
}

std::string formatProfiledPlan(const ProfiledGraph &graph, const ProfiledPlan &plan) {
  auto time = [](double value) { return llvm::format("%.7g", value); };
  constexpr const char *kRow = "{0,5}  {1,7}  {2,12}  {3,12}  {4,12}  {5,12}  {6,10}\n";
  std::string text =
      formatv("{0} on {1}\n\n", formatCount(std::ssize(graph.labels), "node", "nodes"),
              formatCount(std::ssize(plan.stages), "stage", "stages"));
  text += formatv(kRow, "stage", "nodes", "forward", "backward", "transfers", "load", "memory");
  for (auto [number, stage] : llvm::enumerate(plan.stages))
    text += formatv(kRow, number, stage.nodes.size(), time(stage.forward), time(stage.backward),
                    time(stage.transfers), time(loadOf(stage)), formatSize(stage.bytes));

  text += formatv("\nSlowest stage: {0}; no partition can beat {1}", time(plan.bottleneck),
                  time(plan.lowerBound));
  if (plan.isExact)
    text += ", so this one is optimal";
  else if (plan.lowerBound > 0)
    text += formatv(" (a gap of {0:P2})", plan.bottleneck / plan.lowerBound - 1);
  return text + ".\nTimes are predictions from the file's profile, in its unit.\n";
}

std::string formatProfiledPlanAsJson(const ProfiledGraph &graph, const ProfiledPlan &plan) {
  // The profile is of one micro-batch, and a full pipeline finishes one in each bottleneck.
  nlohmann::ordered_json json = {{"version", kPlanVersion},
                                 {"schedule", "none"},
                                 {"micro_batch_size", 1},
                                 {"step_us", plan.bottleneck},
                                 {"bottleneck_us", plan.bottleneck},
                                 {"lower_bound_us", plan.lowerBound},
                                 {"optimal", plan.isExact}};
  for (const ProfiledPlan::Stage &stage : plan.stages) {
    std::vector<int64_t> ids;
    ids.reserve(stage.nodes.size());
    for (int node : stage.nodes)
      ids.push_back(graph.labels[node].id);
    json["stages"].push_back({{"device", "accelerator"},
                              {"forward_us", stage.forward},
                              {"backward_us", stage.backward},
                              {"transfer_us", stage.transfers},
                              {"peak_bytes", stage.bytes},
                              {"nodes", ids}});
  }
  return json.dump(2) + "\n";
}

} // namespace gpipe
