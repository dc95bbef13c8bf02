#include "core/HostMemory.h"

#include "comm/Neighbours.h"
#include "comm/Processes.h"
#include "formats/ControlGroups.h"

#include <atomic>
#include <iomanip>
#include <numeric>
#include <sys/sysinfo.h>

namespace gpipe::runtime {

static std::atomic<int64_t> ownReserved = 0, allReserved = 0;

static void checkFits(int64_t needed, int64_t limit, const char *holder) {
  auto format = [](int64_t bytes) {
    return concat(std::fixed, std::setprecision(1), static_cast<double>(bytes) / 0x1p30, " GiB");
  };
  if (needed > limit)
    throw Error(
        "the ranks on this host need ", format(needed), " of memory together, and ", holder,
        " has ", format(limit),
        "; compile with a smaller --memory or batch, or spread them over hosts with mpirun");
}

HostReservation::HostReservation(const Pipelines &pipelines, bool onHost) {
  const gpipe_pipeline &pipeline = *pipelines.front();
  Processes *processes = Processes::current();
  std::vector<int> ranks(worldSize(pipeline));
  std::iota(ranks.begin(), ranks.end(), 0);
  for (int rank : processes ? processes->neighbours().ranks() : ranks) {
    const gpipe_int *store = tablesOf(pipeline, rank).store_bytes;
    int64_t arena = 0;
    for (const gpipe_pipeline *each : pipelines)
      arena = std::max<int64_t>(arena, tablesOf(*each, rank).arena_bytes);
    int64_t bytes = store[GPIPE_HOST_FRAME] +
                    (onHost ? store[GPIPE_WEIGHT_FRAME] + store[GPIPE_STATE_FRAME] + arena : 0);
    all += bytes;
    own += !processes || rank == processes->world().rank() ? bytes : 0;
  }

  struct sysinfo host{};
  ::sysinfo(&host);
  auto swap = static_cast<int64_t>(host.totalswap * host.mem_unit);
  checkFits(allReserved + all, static_cast<int64_t>(host.totalram * host.mem_unit) + swap,
            "the host");
  if (std::optional<int64_t> limit = readControlGroupLimits().memoryBytes)
    checkFits(ownReserved + own - swap, *limit, "its control group");
  ownReserved += own;
  allReserved += all;
}

HostReservation::~HostReservation() {
  ownReserved -= own;
  allReserved -= all;
}

} // namespace gpipe::runtime
