// Writes generated sources, with the runtime's, as a CMake project that builds without gpipe.

#pragma once

#include "Driver/Toolchain.h"
#include "formats/Safetensors.h"

namespace gpipe {

/// A project that appears in its folder only once it is complete.
class PendingProject {
public:
  /// Throws unless `folder` is new, empty or an earlier project, and holds none of `otherFiles`,
  /// which the command reads or writes.
  PendingProject(const fs::path &folder, std::initializer_list<fs::path> otherFiles);

  void write(Target target, const Sources &sources, std::vector<LazyArray> weights);

  /// Replaces an earlier project and its build. Other files in its folder stay.
  void commit();

private:
  /// As the user spelt it, for messages.
  std::string name;
  fs::path destination;
  std::optional<TemporaryPath> pending;
};

} // namespace gpipe
