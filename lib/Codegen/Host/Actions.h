// A rank's table of actions.

#pragma once

#include "llvm/ADT/SmallVector.h"

#include <map>
#include <optional>
#include <string>

namespace gpipe {

/// Takes the first fields of each `gpipe_action`, and cuts each run around the actions inside it.
class ActionList {
public:
  void addRun(std::string fields);
  /// With `after`, it happens inside the next run, after so many launches.
  void add(std::string fields, std::optional<int> after = std::nullopt);
  void addWithinLastRun(std::string fields, int launches) {
    inRun.emplace(launches, std::move(fields));
  }

  llvm::SmallVector<std::string, 0> finish() &&;

private:
  void endRun();

  llvm::SmallVector<std::string, 0> items;
  /// The last, until its pieces are listed.
  std::string run;
  std::multimap<int, std::string> inRun, inNextRun;
};

} // namespace gpipe
