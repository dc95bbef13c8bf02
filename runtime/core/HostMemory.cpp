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

HostReservation::HostReservation(const gpipe_pipeline &pipeline, bool onHost) {
  Processes *processes = Processes::current();
  std::vector<int> ranks(worldSize(pipeline));
  std::iota(ranks.begin(), ranks.end(), 0);
  for (int rank : processes ? processes->neighbours().ranks() : ranks) {
    if (rank >= worldSize(pipeline))
      continue;
    const gpipe_rank &tables = tablesOf(pipeline, rank);
    int64_t bytes = tables.host_bytes + (onHost ? tables.arena_bytes : 0);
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
