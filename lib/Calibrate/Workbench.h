// Compiles probes as any model is compiled, and runs them with `--profile`.

#pragma once

#include "Calibrate/ProbeGraph.h"
#include "Cost/Devices/Cluster.h"
#include "Cost/Profiles/ProfileFile.h"
#include "Driver/Driver.h"
#include "Driver/TemporaryFolder.h"

#include <csignal>

namespace gpipe {

/// While it exists, Ctrl-C and SIGTERM wait.
class HeldSignals {
public:
  HeldSignals();
  HeldSignals(const HeldSignals &) = delete;
  HeldSignals &operator=(const HeldSignals &) = delete;
  ~HeldSignals();

private:
  sigset_t maskBefore{};
};

class Workbench {
public:
  explicit Workbench(std::string target) : target(std::move(target)) {}

  /// Returns a program that trains `graph`, on one stage unless `options` has more.
  fs::path compile(ProbeGraph &graph, CompileOptions options = {});

  /// Runs `copies` of a program at once. Each measures `steps` after one that warms up.
  static std::vector<Profile> run(const fs::path &program, int64_t steps, int threads = 1,
                                  int copies = 1);

  /// Has a program time the collectives among `ranks`, and prints its table.
  static Fabric timeLinks(const fs::path &program, int ranks, int64_t largestBytes,
                          std::ostream &out);

private:
  std::string target;
  /// Outlives the folder, so that a signal cannot leave that behind.
  HeldSignals signals;
  TemporaryFolder folder;
  int programs = 0;
};

} // namespace gpipe
