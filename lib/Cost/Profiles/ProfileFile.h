// What a program measured with `--profile`.

#pragma once

#include "Cost/Workload.h"

#include <filesystem>

namespace gpipe {

/// How a profile names a routine: its workload, as in "matmul m=256 n=384 k=1536 ...".
std::string formatWorkload(Workload workload);
/// Nothing if `text` is not from `formatWorkload`.
std::optional<Workload> parseWorkload(std::string_view text);

struct Profile {
  /// A routine, or a fused launch of several.
  struct Routine {
    std::vector<Workload> members;
    double calls, totalUs;
  };

  /// "infer", "eval" or "train".
  std::string command;
  /// The `modelKey` of the program's module.
  std::string model;
  std::string device;
  bool isCpu;
  /// Those of a rank, on the CPU.
  int threads;
  int64_t microBatchSize;
  double stepUs;
  /// The part of a step in forward and backward fragments, summed over ranks.
  double passesUs;
  std::vector<Routine> routines;
};

/// Throws Error.
Profile readProfile(const std::filesystem::path &path);

/// By `Workload::index()`, the measured time of routines over what `device` predicts for them.
/// A family that was not measured takes the ratio of all the others together.
std::array<double, kWorkloadFamilies.size()> familyRatios(const Profile &profile,
                                                          const Device &device);

} // namespace gpipe
