// The time of each launch: the cost model's, or what a profile of a real run makes of it.

#pragma once

#include "Cost/Profiles/ProfileFile.h"
#include "pipe/Pipe.h"

#include "llvm/ADT/StringMap.h"

#include "Routines/ExampleLengths.h"
#include <deque>

namespace gpipe {

/// Follows from the names and shapes of the stored tensors, so that the plan does not change it.
std::string modelKey(mlir::ModuleOp module);

class LaunchTimes {
public:
  /// `profilePath` may be empty. Throws Error for a bad file.
  LaunchTimes(mlir::ModuleOp module, const std::string &profilePath);

  /// In microseconds.
  double of(pipe::LaunchOp launch, const Device &device);
  /// Whether a waiting rank may take half of it.
  bool isShared(pipe::LaunchOp launch, const Device &device);
  const Workload &workloadOf(pipe::LaunchOp launch);

  /// Sentences for the plan on what the profile did. `of` adds to them.
  std::vector<std::string> notes;

private:
  struct Ratio {
    double measuredUs = 0, predictedUs = 0;
  };

  struct DeviceTimes {
    Device device;
    /// Measured over predicted on the profile's device: by `formatWorkload`, and by family.
    llvm::StringMap<Ratio> measured;
    std::array<double, kWorkloadFamilies.size()> families{1, 1, 1, 1, 1, 1};
    llvm::DenseMap<mlir::Attribute, double> byRoutine;
  };

  void noteMatches(mlir::ModuleOp module, const Profile &run);
  Device profiledDevice(const Profile &run, const Device &planned);
  DeviceTimes &timesOn(const Device &device);
  void note(const std::string &sentence);

  mlir::SymbolTable routines;
  ExampleLengths lengths;
  std::optional<Profile> profile;
  std::deque<Workload> workloads;
  llvm::DenseMap<mlir::Attribute, const Workload *> workloadOfRoutine;
  std::vector<DeviceTimes> devices;
};

} // namespace gpipe
