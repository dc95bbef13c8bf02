#include "Calibrate/Calibrate.h"

#include "Calibrate/Probes.h"
#include "Calibrate/Workbench.h"
#include "Cost/Cpu/CpuFit.h"
#include "Cost/Devices/Gpus.h"
#include "formats/Error.h"

#include <algorithm>
#include <chrono>
#include <format>
#include <map>

namespace gpipe {
namespace {

using Clock = std::chrono::steady_clock;
using Microseconds = std::chrono::duration<double, std::micro>;

/// One program, run in one way.
struct Trial {
  fs::path program;
  int threads = 1, copies = 1;
};

class Calibration {
public:
  Calibration(const CalibrateOptions &options, const std::string &target, std::ostream &out)
      : precision(options.precision), isEmulated(target == "cuda-emulated"), out(out),
        deadline(Clock::now() + Microseconds(options.seconds * 1e6)), workbench(target) {}

  Cluster measureCpu() {
    Host host = hostCluster(/*gpus=*/false, 1).hosts().front();
    auto &[device, count, fabric] = host.groups.front();
    host.fabric = fabric = measureLink(fabric);
    fabric.measured = measureCollectives(std::clamp(device.cpu.cores, 2, 8), 16 << 20);
    for (const auto &[threads, profile] : runUntilDeadline(cpuTrials(device))) {
      device.name = profile.device;
      device.cpu.teams.push_back({threads, fitCpuPrices(profile.routines, threads)});
      Device team{.isCpu = true, .cpu = {.cores = threads, .teams = device.cpu.teams}};
      report(concat("With ", threads, threads == 1 ? " thread" : " threads", " a stage"), profile,
             team);
    }
    // As many as gpipe-compile would use. With other --stages, they are divided anew.
    count = std::min(device.cpu.cores, 2);
    device.memoryBytes /= count;
    return {device.name, {host}, host.fabric};
  }

  Cluster measureGpus() {
    int gpus = isEmulated ? 2 : static_cast<int>(listGpus().size());
    if (gpus == 0)
      throw Error("this host has no GPU to measure; use --target cpu, or predict for any GPU with "
                  "gpipe-plan --devices");
    Cluster known = hostCluster(/*gpus=*/true, gpus);
    Host host = known.hosts().front();
    if (int alike = host.groups.front().count; gpus > 1) {
      Fabric &fabric = alike > 1 ? host.groups.front().fabric : host.fabric;
      fabric = measureLink(fabric);
      fabric.measured = measureCollectives(std::max(alike, 2), isEmulated ? 16 << 10 : 256 << 20);
    }

    ProbeGraph graph;
    addGpuProbes(graph, isEmulated);
    Trial trial{workbench.compile(graph, {.precision = precision.empty() ? "bf16" : precision})};
    Profile profile = runUntilDeadline({trial}).begin()->second;
    const Device &first = known.device(0);
    auto scale = familyRatios(profile, first);
    for (double &factor : scale)
      factor = std::clamp(factor, 1 / kLargestScale, kLargestScale);
    for (DeviceGroup &group : host.groups)
      if (group.device == first)
        group.device.scale = scale;
      else
        out << "Not measured: " << group.device.name
            << ". To measure it, put it first in CUDA_VISIBLE_DEVICES.\n";
    report("On " + profile.device, profile, host.groups.front().device);
    if (isEmulated)
      out << "These are the emulator's times, which say nothing about any GPU.\n";
    return {isEmulated ? "emulated" : known.name, {host}, known.network()};
  }

private:
  /// What a device file can hold.
  static constexpr double kLargestScale = 1e3;

  /// A stage's threads compete with the other stages' for memory, caches and power. So each size of
  /// team runs in as many copies as fill the host.
  std::vector<Trial> cpuTrials(const Device &host) {
    constexpr int64_t kBytesOfCopy = int64_t{2} << 30;
    std::vector<fs::path> programs;
    for (std::string type : {"f32", "bf16", "f16"})
      if (type == "f32" || type == precision || precision.empty()) {
        ProbeGraph graph;
        (type == "f32" ? addCpuProbes : addCpuContractionProbes)(graph);
        programs.push_back(workbench.compile(graph, {.precision = type}));
      }
    std::vector<Trial> trials;
    for (int stages : {1, 2, 8}) {
      int threads = std::max(host.cpu.cores / stages, 1);
      if (!trials.empty() && trials.back().threads == threads)
        continue;
      int64_t copies =
          std::clamp<int64_t>(host.memoryBytes / kBytesOfCopy, 1, host.cpu.cores / threads);
      for (const fs::path &program : programs)
        trials.push_back({program, threads, static_cast<int>(copies)});
    }
    return trials;
  }

  /// Runs each trial briefly, and again for as many steps as there is time for. Returns all the
  /// routines, by threads.
  std::map<int, Profile> runUntilDeadline(const std::vector<Trial> &trials) {
    constexpr double kMostSteps = 500;
    std::map<int, Profile> merged;
    double stepsUs = 0;
    auto runAll = [&](int64_t steps) {
      stepsUs = 0;
      for (const auto &[program, threads, copies] : trials)
        for (const Profile &profile : Workbench::run(program, steps, threads, copies)) {
          stepsUs += profile.stepUs / copies;
          if (auto [entry, isNew] = merged.try_emplace(threads, profile); !isNew)
            std::ranges::copy(profile.routines, std::back_inserter(entry->second.routines));
        }
    };
    Clock::time_point start = Clock::now();
    runAll(1);
    Clock::time_point now = Clock::now();
    double steps = 1 + ((deadline - now) - (now - start)) / Microseconds(stepsUs);
    if (steps >= 1)
      runAll(static_cast<int64_t>(std::min(steps, kMostSteps)));
    return merged;
  }

  /// The time of a step in which no stage runs: that of two transfers, if there are two stages.
  double measureGapUs(int stages, int64_t bytes) {
    ProbeGraph graph;
    CompileOptions options{.optimizer = "sgd", .stages = stages};
    std::string second = addLinkProbe(graph, bytes);
    if (stages > 1)
      options.cuts = {second};
    linkProbe = workbench.compile(graph, options);
    Profile profile = Workbench::run(linkProbe, isEmulated ? 1 : 40).front();
    return profile.stepUs - profile.passesUs;
  }

  /// From the first device to the second, and back.
  Fabric measureLink(const Fabric &nominal) {
    constexpr int64_t kSmall = 1 << 10;
    int64_t large = isEmulated ? 16 << 10 : 16 << 20;
    double aloneUs = measureGapUs(1, kSmall), smallUs = measureGapUs(2, kSmall);
    double extraUs = measureGapUs(2, large) - smallUs;
    if (extraUs <= 0) {
      out << "The link's times were lost in noise, so it keeps its nominal figures.\n";
      return nominal;
    }
    // The bounds are those of a device file.
    Link link{std::clamp((smallUs - aloneUs) / 2, 1.0, 1e6),
              std::clamp(2 * static_cast<double>(large - kSmall) / extraUs, 1.0, 1e8)};
    out << std::format("Between stages: {:.0f} us, and {:.3g} GB/s.\n", link.latencyUs,
                       link.bytesPerUs / 1e3)
        << std::flush;
    return {"", link};
  }

  /// Any program can time them, so this follows `measureLink`.
  std::vector<CollectiveTime> measureCollectives(int ranks, int64_t largestBytes) {
    return Workbench::timeLinks(linkProbe, ranks, largestBytes, out).measured;
  }

  void report(const std::string &subject, const Profile &profile, const Device &fitted) {
    double flops = 0, gemmsUs = 0, allUs = 0, errorUs = 0;
    for (const auto &[members, calls, totalUs] : profile.routines) {
      if (members.size() > 1)
        continue;
      allUs += totalUs;
      errorUs += std::abs(calls * predictUs(members.front(), fitted) - totalUs);
      if (std::holds_alternative<MatmulWork>(members.front())) {
        flops += calls * contractionFlops(members.front());
        gemmsUs += totalUs;
      }
    }
    out << std::format("{}: GEMMs ran at {:.1f} GFLOP/s, and the model is off by {:.0f}% "
                       "for the average launch.\n",
                       subject, flops / gemmsUs / 1e3, 100 * errorUs / allUs);
  }

  std::string precision;
  bool isEmulated;
  std::ostream &out;
  std::chrono::time_point<Clock, std::chrono::duration<double, std::nano>> deadline;
  Workbench workbench;
  fs::path linkProbe;
};

} // namespace

void calibrate(const CalibrateOptions &options, std::ostream &out) {
  std::string target = options.target;
  if (target.empty())
    target = listGpus().empty() ? "cpu" : "cuda";
  {
    OutputFile failsNowIfUnwritable(options.output);
  }
  std::optional<Fabric> network;
  if (!options.network.empty())
    network = readLinkFile(options.network);
  out << "Measuring; leave the host idle meanwhile.\n" << std::flush;
  Cluster cluster = [&] {
    Calibration calibration(options, target, out);
    return target == "cpu" ? calibration.measureCpu() : calibration.measureGpus();
  }();
  cluster = {cluster.name, std::vector(options.hosts, cluster.hosts().front()),
             network.value_or(cluster.network())};
  writeFile(options.output, formatDeviceFile(cluster));
  out << "Wrote " << quote(options.output.string()) << ", for --devices.\n";
}

} // namespace gpipe
