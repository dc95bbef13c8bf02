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
    members = {static_cast<Member *>(shared), static_cast<size_t>(place.localSize)};
    own = &members[place.localRank];
  }
}

int Neighbours::cores() const {
  auto rivals = std::ranges::count_if(members, [&](const Member &member) {
    cpu_set_t both;
    CPU_AND(&both, &member.allowed, &own->allowed);
    return CPU_COUNT(&both) > 0;
  });
  return CPU_COUNT(&own->allowed) / std::max(static_cast<int>(rivals), 1);
}

std::vector<int> Neighbours::ranks() const {
  std::vector<int> all(members.size());
  std::ranges::transform(members, all.begin(), &Member::rank);
  return all;
}

void Neighbours::wake(int rank) {
  auto member = std::ranges::find(members, rank, &Member::rank);
  if (member == members.end())
    return;
  ++atomic_ref(member->timesWoken);
  if (atomic_ref(member->sleepers) > 0)
    ::syscall(SYS_futex, &member->timesWoken, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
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
  for (Member &member : members) {
    int core = atomic_ref(member.lentCore), none = kNoCore;
    if (core != kNoCore && core != ::sched_getcpu() &&
        atomic_ref(member.borrowedCore).compare_exchange_strong(none, core))
      return core;
  }
  return std::nullopt;
}

void Neighbours::returnCore(int core) {
  for (Member &member : members)
    if (int held = core; atomic_ref(member.borrowedCore).compare_exchange_strong(held, kNoCore))
      return;
}

} // namespace gpipe::runtime
