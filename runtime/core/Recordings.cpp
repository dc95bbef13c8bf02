#include "core/Recordings.h"

namespace gpipe::runtime {

size_t Recordings::add(const FragmentRun &run, const DryRun &dryRun) {
  std::tuple work{run.fragment,
                  run.firstLaunch,
                  run.endLaunch,
                  run.lane,
                  dryRun.hasBatchedPorts ? run.microBatch : 0,
                  dryRun.addresses};
  bool canStartSums =
      run.microBatch == 0 && std::ranges::any_of(dryRun.launches, [&](const auto &launch) {
        return routines.canStartSum(launch.first);
      });
  runs.push_back(
      {run, works.try_emplace(work, works.size()).first->second, dryRun.extents, canStartSums});
  return runs.size() - 1;
}

std::function<void()> Recordings::issueFor(size_t number) {
  // Each takes time to make, and device memory. Runs beyond these are issued launch by launch.
  constexpr size_t kMostRecordings = 256;
  const auto &[run, work, used, canStartSums] = runs[number];
  Extents own(used.empty() ? 0 : run.extents->size());
  for (int extent : used)
    if (!own.empty())
      own[extent] = (*run.extents)[extent];
  std::tuple key{work, own, canStartSums && dispatcher.startsSums};
  if (auto found = recordings.find(key); found != recordings.end())
    return found->second;
  auto issue = [this, fixed = run, own]() mutable {
    fixed.extents = &own;
    dispatcher.issue(fixed);
  };
  if (recordings.size() == kMostRecordings)
    return issue;
  return recordings[key] = device.record(issue);
}

} // namespace gpipe::runtime
