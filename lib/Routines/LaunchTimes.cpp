#include "Routines/LaunchTimes.h"

#include "Cost/Cpu/CpuCost.h"
#include "Routines/Describe.h"
#include "formats/Error.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/xxhash.h"

#include <set>

using namespace mlir;

namespace gpipe {

std::string modelKey(ModuleOp module) {
  std::set<std::string> tensors;
  for (auto global : module.getOps<pipe::GlobalOp>())
    if (nn::isInWeightsFile(global.getRole()))
      for (nn::PartAttr part : pipe::partsOf(global))
        tensors.insert(concat(part.getName().str(), " ", nn::product(part.getWholeShape())));
  return llvm::utohexstr(llvm::xxh3_64bits(llvm::join(tensors, "\n")), /*LowerCase=*/true);
}

LaunchTimes::LaunchTimes(ModuleOp module, const std::string &profilePath)
    : routines(module), lengths(module) {
  if (!profilePath.empty())
    noteMatches(module, profile.emplace(readProfile(profilePath)));
}

void LaunchTimes::noteMatches(ModuleOp module, const Profile &run) {
  if (run.model != modelKey(module))
    note("The profile is of another model, so it says more of the device than of these launches.");
  llvm::StringSet<> keys;
  for (const Profile::Routine &routine : run.routines)
    for (const Workload &member : routine.members)
      keys.insert(formatWorkload(member));

  auto program = routines.lookup<pipe::ProgramOp>(run.command);
  if (!program) // It is a profile of training, and this model only infers.
    program = routines.lookup<pipe::ProgramOp>(names::kInfer);
  if (!program)
    return;
  DenseMap<Attribute, bool> isMeasured;
  int launches = 0, measured = 0;
  program.walk([&](pipe::LaunchOp launch) {
    if (pipe::collectiveOf(launch, routines))
      return;
    auto [entry, isNew] = isMeasured.try_emplace(launch.getRoutineAttr());
    if (isNew)
      entry->second = keys.contains(formatWorkload(workloadOf(launch)));
    ++launches;
    measured += entry->second;
  });
  std::string subject = concat(launches, " launches of '", program.getSymName().str(), "'");
  if (measured == launches)
    return note(concat("The profile measured all ", subject, "."));
  std::string reason;
  if (std::cmp_not_equal(run.microBatchSize, program.getMicroBatchSize()))
    reason = concat(", since its micro-batches were of ", run.microBatchSize);
  note(concat("The profile measured ", measured, " of the ", subject, reason,
              "; the others are predictions, corrected by it."));
}

Device LaunchTimes::profiledDevice(const Profile &run, const Device &planned) {
  if (run.isCpu) {
    // Nothing else is known of the profile's processor than that it is like the planned one.
    Device cpu = planned.isCpu ? planned : Device{.isCpu = true};
    cpu.cpu.cores = run.threads;
    cpu.cpu.ranks = 1;
    if (!planned.isCpu)
      note(concat("The profile is from a CPU, which says little of ", quote(planned.name), "."));
    return cpu;
  }
  std::optional<Device> gpu = findGpu(run.device);
  if (!planned.isCpu && (run.device == planned.name || (gpu && gpu->gpu == planned.gpu)))
    return planned;
  if (gpu) {
    note(concat("The profile's times are scaled from ", gpu->name, " to ", quote(planned.name),
                " as the cost model predicts."));
    return *gpu;
  }
  note(concat("The profile's GPU, ", quote(run.device), ", is not in the catalogue, so its times ",
              "stand for those of ", quote(planned.name), "."));
  return planned;
}

LaunchTimes::DeviceTimes &LaunchTimes::timesOn(const Device &device) {
  if (auto found = std::ranges::find(devices, device, &DeviceTimes::device); found != devices.end())
    return *found;
  DeviceTimes &times = devices.emplace_back();
  times.device = device;
  if (!profile)
    return times;
  Device profiled = profiledDevice(*profile, device);
  times.families = familyRatios(*profile, profiled);
  for (const auto &[members, calls, totalUs] : profile->routines) {
    // A fused launch's members divide its time as the model would.
    double fusedUs = 0;
    for (const Workload &member : members)
      fusedUs += predictUs(member, profiled);
    for (const Workload &member : members) {
      double memberUs = predictUs(member, profiled);
      Ratio &ratio = times.measured[formatWorkload(member)];
      ratio.measuredUs += totalUs * memberUs / fusedUs;
      ratio.predictedUs += calls * memberUs;
    }
  }
  return times;
}

void LaunchTimes::note(const std::string &sentence) {
  if (!llvm::is_contained(notes, sentence))
    notes.push_back(sentence);
}

const Workload &LaunchTimes::workloadOf(pipe::LaunchOp launch) {
  const Workload *&workload = workloadOfRoutine[launch.getRoutineAttr()];
  if (!workload)
    workload = &workloads.emplace_back(
        describeLaunch(launch, routines.lookup<pipe::Routine>(launch.getRoutine())));
  return *workload;
}

double LaunchTimes::of(pipe::LaunchOp launch, const Device &device) {
  DeviceTimes &times = timesOn(device);
  auto [entry, isNew] = times.byRoutine.try_emplace(launch.getRoutineAttr());
  if (isNew) {
    const Workload &workload = workloadOf(launch);
    Ratio ratio = profile ? times.measured.lookup(formatWorkload(workload)) : Ratio();
    double correction = ratio.predictedUs > 0 ? ratio.measuredUs / ratio.predictedUs
                                              : times.families[workload.index()];
    Operation *routine = routines.lookup(launch.getRoutine());
    double us = correction * lengths.predictUs(workload, routine, device);
    if (auto loop = dyn_cast<pipe::LoopOp>(routine)) {
      for (auto inner : loop.getOps<pipe::LaunchOp>())
        us += of(inner, device);
      us *= lengths.stepsOf(loop, launch->getParentOfType<pipe::ProgramOp>());
    }
    return times.byRoutine[launch.getRoutineAttr()] = us;
  }
  return entry->second;
}

bool LaunchTimes::isShared(pipe::LaunchOp launch, const Device &device) {
  return isHalved(workloadOf(launch), device);
}

} // namespace gpipe
