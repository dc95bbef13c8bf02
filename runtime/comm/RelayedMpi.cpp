#include "comm/RelayedMpi.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>
#include <unistd.h>
#include <vector>

namespace gpipe::runtime {
namespace {

constexpr int kMaximumTag = -1;

/// Never deleted, since the carrier's threads may outlive the static objects.
std::atomic<RelayedMpi *> relay = nullptr;

} // namespace

void RelayedMpi::open(const Place &place, std::span<std::byte> shared) {
  relay = new RelayedMpi(place, shared);
}

RelayedMpi *RelayedMpi::current() { return relay; }

std::optional<RelayedMpi::Outgoing> RelayedMpi::nextToSend() {
  std::unique_lock lock(mutex);
  hasWork.wait(lock, [&] { return hasLeft || !outgoing.empty(); });
  return outgoing.empty() ? std::nullopt : std::optional(outgoing.front());
}

void RelayedMpi::noteSent(bool hasFailed) {
  std::scoped_lock lock(mutex);
  if (std::optional<uint64_t> ticket = outgoing.front().ticket)
    completed.push_back({.ticket = *ticket, .error = hasFailed ? "the connection broke" : nullptr});
  outgoing.pop_front();
}

void RelayedMpi::deliver(int peer, int tag, std::span<const char> bytes) {
  std::scoped_lock lock(mutex);
  arrive(peer, tag, bytes);
}

void RelayedMpi::leave() {
  if (auto [call, argument] = onEnd; call)
    call(argument);
  std::scoped_lock lock(mutex);
  hasLeft = true;
  hasWork.notify_all();
}

const char *RelayedMpi::start(Place &own, unsigned, void (*beforeEnd)(void *), void *argument) {
  own = place;
  onEnd = {beforeEnd, argument};
  return nullptr;
}

void *RelayedMpi::share(const void *own, size_t bytes) {
  // The array comes after a cache line that counts those who have written.
  constexpr size_t kLine = 64;
  if (kLine + bytes * place.localSize > shared.size())
    return nullptr;
  std::memcpy(&shared[kLine + bytes * place.localRank], own, bytes);
  std::atomic_ref written(*reinterpret_cast<int *>(shared.data()));
  for (++written; written < place.localSize;)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return &shared[kLine];
}

void RelayedMpi::post(uint64_t ticket, bool sends, void *buffer, int bytes, int peer, int tag) {
  std::span room(static_cast<char *>(buffer), bytes);
  std::scoped_lock lock(mutex);
  std::deque<Arrival> &waiting = arrivals[tag];
  if (sends && peer == place.rank) {
    arrive(peer, tag, room);
    completed.push_back({ticket});
  } else if (sends) {
    outgoing.push_back({peer, tag, room, ticket});
    hasWork.notify_all();
  } else if (auto first = std::ranges::find(waiting, peer, &Arrival::peer);
             first != waiting.end()) {
    fill({ticket, peer, room}, first->bytes);
    waiting.erase(first);
  } else {
    receives[tag].push_back({ticket, peer, room});
  }
}

void RelayedMpi::arrive(int peer, int tag, std::span<const char> bytes) {
  std::deque<Receive> &waiting = receives[tag];
  if (auto first = std::ranges::find(waiting, peer, &Receive::peer); first != waiting.end()) {
    fill(*first, bytes);
    waiting.erase(first);
  } else {
    arrivals[tag].push_back({peer, {bytes.begin(), bytes.end()}});
  }
  if (tag == kMaximumTag)
    finishMaximum();
}

void RelayedMpi::fill(const Receive &receive, std::span<const char> bytes) {
  size_t count = std::min(bytes.size(), receive.room.size());
  std::ranges::copy(bytes.first(count), receive.room.begin());
  completed.push_back({.ticket = receive.ticket,
                       .bytes = static_cast<int>(count),
                       .isTooLong = count < bytes.size()});
}

void RelayedMpi::postMaximum(uint64_t ticket, int *value) {
  std::scoped_lock lock(mutex);
  std::span bytes(reinterpret_cast<const char *>(&offered.emplace_back(*value)), sizeof(int));
  for (int peer = 0; peer < place.size; ++peer)
    if (peer != place.rank)
      outgoing.push_back({peer, kMaximumTag, bytes});
  hasWork.notify_all();
  maximum = {ticket, value};
  finishMaximum();
}

void RelayedMpi::finishMaximum() {
  // A peer may be one maximum ahead, so only the first value from each counts.
  std::vector<bool> isSeen(place.size);
  std::deque<Arrival> later;
  int largest = maximum ? *maximum->second : 0, seen = 1;
  for (const Arrival &arrival : arrivals[kMaximumTag]) {
    if (isSeen[arrival.peer]) {
      later.push_back(arrival);
      continue;
    }
    int value = 0;
    std::memcpy(&value, arrival.bytes.data(), std::min(sizeof value, arrival.bytes.size()));
    largest = std::max(largest, value);
    isSeen[arrival.peer] = true;
    ++seen;
  }
  if (!maximum || seen < place.size)
    return;
  *maximum->second = largest;
  completed.push_back({maximum->first});
  arrivals[kMaximumTag] = std::move(later);
  maximum.reset();
}

void RelayedMpi::cancel(uint64_t ticket) {
  std::scoped_lock lock(mutex);
  for (auto &[tag, waiting] : receives)
    if (std::erase_if(waiting, [&](const Receive &x) { return x.ticket == ticket; }) > 0)
      completed.push_back({.ticket = ticket, .isCancelled = true});
}

bool RelayedMpi::poll(Completion &completion) {
  std::scoped_lock lock(mutex);
  if (completed.empty())
    return false;
  completion = completed.front();
  completed.pop_front();
  return true;
}

bool RelayedMpi::probe(int tag, int &peer, int &bytes) {
  std::scoped_lock lock(mutex);
  const std::deque<Arrival> &waiting = arrivals[tag];
  if (waiting.empty())
    return false;
  peer = waiting.front().peer;
  bytes = static_cast<int>(waiting.front().bytes.size());
  return true;
}

// torchrun ends the others when one fails.
void RelayedMpi::abort(int status) { ::_exit(status); }

} // namespace gpipe::runtime
