#include "Cost/Devices/CpuHost.h"

#include "formats/ControlGroups.h"

#include <algorithm>
#include <climits>
#include <sched.h>
#include <thread>
#include <unistd.h>

namespace gpipe {
namespace {

int allowedCores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0)
    return CPU_COUNT(&allowed);
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

int64_t usableMemory() {
  return std::min(int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE),
                  readControlGroupLimits().memoryBytes.value_or(INT64_MAX));
}

} // namespace

Device hostCpu() {
  int cores = std::min(allowedCores(), readControlGroupLimits().cores.value_or(INT_MAX));
  return {.name = "cpu", .isCpu = true, .cpu = {.cores = cores}};
}

void shareCpu(Host &host) {
  int ranks = 0;
  for (const DeviceGroup &group : host.groups)
    ranks += group.count;
  for (DeviceGroup &group : host.groups) {
    if (!group.device.isCpu)
      continue;
    group.device.cpu.ranks = ranks;
    if (group.device.memoryBytes == 0)
      group.device.memoryBytes = usableMemory() / ranks;
  }
}

} // namespace gpipe
