#include "comm/Neighbours.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace gpipe::runtime {

using std::atomic_ref;

Neighbours::Neighbours(Mpi &mpi, const Mpi::Place &place) : lone{place.rank} {
  ::sched_getaffinity(0, sizeof(lone.allowed), &lone.allowed);
  if (void *shared = mpi.share(&lone, sizeof(lone))) {
    seats = {static_cast<Seat *>(shared), static_cast<size_t>(place.localSize)};
    own = &seats[place.localRank];
  }
}

int Neighbours::cores() const {
  auto rivals = std::ranges::count_if(seats, [&](const Seat &seat) {
    cpu_set_t both;
    CPU_AND(&both, &seat.allowed, &own->allowed);
    return CPU_COUNT(&both) > 0;
  });
  return CPU_COUNT(&own->allowed) / std::max(static_cast<int>(rivals), 1);
}

std::vector<int> Neighbours::ranks() const {
  std::vector<int> all(seats.size());
  std::ranges::transform(seats, all.begin(), &Seat::rank);
  return all;
}

void Neighbours::wake(int rank) {
  auto seat = std::ranges::find(seats, rank, &Seat::rank);
  if (seat == seats.end())
    return;
  ++atomic_ref(seat->timesWoken);
  if (atomic_ref(seat->sleepers) > 0)
    ::syscall(SYS_futex, &seat->timesWoken, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

uint32_t Neighbours::timesWoken() const { return atomic_ref(own->timesWoken); }

void Neighbours::sleep(uint32_t seen, Seconds most) {
  timespec limit{0, std::min<long>(static_cast<long>(most.count() * 1e9), 999'999'999)};
  ++atomic_ref(own->sleepers);
  ::syscall(SYS_futex, &own->timesWoken, FUTEX_WAIT, seen, &limit, nullptr, 0);
  --atomic_ref(own->sleepers);
}

void Neighbours::lendCore(bool lends) {
  atomic_ref(own->lentCore) = lends ? ::sched_getcpu() : kNoCore;
}

std::optional<int> Neighbours::borrowCore() {
  for (Seat &seat : seats) {
    int core = atomic_ref(seat.lentCore), none = kNoCore;
    if (core != kNoCore && core != ::sched_getcpu() &&
        atomic_ref(seat.borrowedCore).compare_exchange_strong(none, core))
      return core;
  }
  return std::nullopt;
}

void Neighbours::returnCore(int core) {
  for (Seat &seat : seats)
    if (int held = core; atomic_ref(seat.borrowedCore).compare_exchange_strong(held, kNoCore))
      return;
}

} // namespace gpipe::runtime
