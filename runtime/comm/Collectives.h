// Collectives on host memory, built from messages.

#pragma once

#include "comm/Transport.h"

namespace gpipe::runtime {

/// Each element of a reduction has one owner, which gets every rank's value and combines them in
/// the order of the ranks. That moves as few bytes as a ring does, and unlike MPI's own collectives
/// gives bits that depend on neither the transport, nor the size, nor the element's place.
class Collectives {
public:
  explicit Collectives(Circle circle) : circle(std::move(circle)) {}

  /// Returns once all are complete. The calls share their rounds of messages.
  void run(std::span<const Call> calls);

private:
  /// Elements whose other terms are on their way to `received`.
  struct Piece {
    const Call *call;
    const std::byte *own, *received;
    std::byte *result;
    size_t count;
  };

  void reduceAtOwners(const Call &call);
  void spread(const Call &call);
  void broadcast(const Call &call);
  void barrier();
  /// Both ends know which messages are empty, and leave those out.
  void exchange(int peer, std::span<std::byte> received, std::span<const std::byte> sent);
  /// Waits for the messages so far, and combines the pieces.
  void endRound();
  /// Calls `visit` with each other rank. No two ranks begin with the same one.
  template <typename Visit>
  void forEachPeer(Visit visit) const {
    for (int distance = 1; distance < circle.size(); ++distance)
      visit((circle.rank + distance) % circle.size());
  }

  Circle circle;
  Countdown round = makeCountdown();
  std::vector<Piece> pieces;
  std::unique_ptr<std::byte[]> scratch;
  size_t scratchUsed = 0;
};

} // namespace gpipe::runtime
