#include "Plan/Reasons.h"

#include "formats/Error.h"

#include <algorithm>
#include <format>
#include <map>

namespace gpipe {
namespace {

constexpr double kNoFit = std::numeric_limits<double>::infinity();

/// The best that is known of one value of a choice.
struct Step {
  double us = kNoFit;
  bool isBound = false;

  auto operator<=>(const Step &) const = default;
};

template <typename Key>
using Steps = std::map<Key, Step>;

template <typename Key>
void note(Steps<Key> &steps, const Key &key, const PlanSearch::Candidate &candidate) {
  steps[key] = std::min(steps[key], Step{candidate.stepUs.value_or(kNoFit), candidate.isBound});
}

/// As in "the step is predicted 4.0% longer with a, at least 9.1% with b; c does not fit."
template <typename Key>
std::string compare(const Steps<Key> &steps, const Key &chosen, double stepUs) {
  constexpr size_t kRivalsShown = 3;
  std::vector<std::pair<Step, Key>> rivals;
  std::vector<std::string> tooLarge, slower;
  for (const auto &[key, step] : steps)
    if (key != chosen && step.us == kNoFit)
      tooLarge.push_back(concat(key));
    else if (key != chosen)
      rivals.emplace_back(step, key);
  std::ranges::sort(rivals);
  rivals.resize(std::min(rivals.size(), kRivalsShown));
  for (const auto &[step, key] : rivals)
    slower.push_back(std::format("{}{:.1f}% {}with {}", step.isBound ? "at least " : "",
                                 std::max(step.us / stepUs - 1, 0.0) * 100,
                                 slower.empty() ? "longer " : "", key));
  std::string text = slower.empty() ? "" : "the step is predicted " + join(slower, std::identity{});
  if (!tooLarge.empty())
    text += concat(text.empty() ? "" : "; ", join(tooLarge, std::identity{}),
                   tooLarge.size() == 1 ? " does" : " do", " not fit");
  return text + ".";
}

} // namespace

std::vector<std::string> explainChoice(const PlanSearch &search, int64_t microBatchSize,
                                       int replicas) {
  const Plan &plan = search.best;
  Steps<std::string> schedules;
  Steps<int64_t> sizes;
  Steps<Recompute> modes;
  for (const PlanSearch::Candidate &candidate : search.candidates) {
    note(sizes, candidate.microBatchSize, candidate);
    if (candidate.microBatchSize != microBatchSize)
      continue;
    note(schedules, candidate.schedule, candidate);
    if (candidate.schedule == plan.name)
      note(modes, candidate.recompute, candidate);
  }

  Steps<std::string> meshes;
  std::string chosen;
  for (const PlanSearch::Mesh &mesh : search.meshes) {
    std::string name = concat(mesh.stages, " by ", mesh.replicas);
    meshes[name] = {mesh.stepUs.value_or(kNoFit), mesh.isBound};
    chosen = mesh.replicas == replicas ? name : chosen;
  }

  std::vector<std::string> reasons;
  if (meshes.size() > 1)
    reasons.push_back(
        concat("Stages by replicas, ", chosen, ": ", compare(meshes, chosen, plan.stepUs)));
  if (const auto &whole = search.unsharded) {
    Steps<std::string> states{{"sharded", {plan.stepUs}},
                              {"whole state", {whole->stepUs.value_or(kNoFit), whole->isBound}}};
    reasons.push_back("Optimizer state is sharded: " +
                      compare(states, std::string("sharded"), plan.stepUs));
  }
  if (schedules.size() > 1)
    reasons.push_back(
        concat("Schedule ", plan.name, ": ", compare(schedules, plan.name, plan.stepUs)));
  if (sizes.size() > 1)
    reasons.push_back(concat("Micro-batches of ", microBatchSize, ": ",
                             compare(sizes, microBatchSize, plan.stepUs)));
  auto again = std::ranges::count(plan.runsAgain, true);
  if (auto never = modes.find(Recompute::Never); again > 0 && never != modes.end())
    reasons.push_back(concat("Recomputation: ", again, again == 1 ? " kernel runs" : " kernels run",
                             " twice, since ",
                             never->second.us == kNoFit ? "keeping every value does not fit."
                                                        : "no faster cuts can keep every value."));
  return reasons;
}

std::string explainMapping(bool adjacent, double stepUs, double otherwiseUs) {
  return std::format("{} are on neighbouring devices: the other way round, a plain pipeline's step "
                     "is predicted {:.1f}% longer.",
                     adjacent ? "A stage's replicas" : "A replica's stages",
                     std::max(otherwiseUs / stepUs - 1, 0.0) * 100);
}

} // namespace gpipe
