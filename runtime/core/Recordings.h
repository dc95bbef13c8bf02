// Runs that the device has recorded, to replay them.

#pragma once

#include "core/Context.h"

namespace gpipe::runtime {

/// A recording serves all runs that do the same work: those of one piece of a fragment, at the same
/// addresses and extents, which all start their sums or all add to them.
class Recordings {
public:
  Recordings(Device &device, Dispatcher &dispatcher, const RoutineSet &routines)
      : device(device), dispatcher(dispatcher), routines(routines) {}

  /// Returns the number by which `issueFor` knows the run.
  size_t add(const FragmentRun &run, const DryRun &dryRun);
  /// The cheapest way to issue a run at the extents that it now has. It may record, which can wait
  /// for the whole device, so it is not for use while a message is under way.
  std::function<void()> issueFor(size_t number);

private:
  struct Known {
    FragmentRun run;
    size_t work;
    std::set<int> extents;
    bool canStartSums;
  };

  Device &device;
  Dispatcher &dispatcher;
  const RoutineSet &routines;
  std::vector<Known> runs;
  std::map<std::tuple<const gpipe_fragment *, int, int, int, int, std::vector<const void *>>,
           size_t>
      works;
  std::map<std::tuple<size_t, Extents, bool>, std::function<void()>> recordings;
};

} // namespace gpipe::runtime
