// Refuses ranks that cannot all be in the host's memory, before the system kills them for it.

#pragma once

#include "core/Program.h"

namespace gpipe::runtime {

/// Counts the ranks' memory on this host for as long as it lives, with that of the process's other
/// executors. Throws if they are more than the host, or a control group, has.
class HostReservation {
public:
  /// The ranks are `onHost`, or else only their offloaded state is.
  HostReservation(const Pipelines &pipelines, bool onHost);
  HostReservation(const HostReservation &) = delete;
  HostReservation &operator=(const HostReservation &) = delete;
  ~HostReservation();

private:
  /// Of this process's ranks, and of all on its host.
  int64_t own = 0, all = 0;
};

} // namespace gpipe::runtime
