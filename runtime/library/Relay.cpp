// `RelayedMpi`, for the Python package alone.

#include "comm/Launcher.h"
#include "comm/RelayedMpi.h"

using gpipe::runtime::RelayedMpi;

extern "C" {

int gpipe_relay_is_needed() { return !RelayedMpi::current() && gpipe::runtime::isUnderTorchrun(); }

void gpipe_relay_open(int rank, int size, int localRank, int localSize, std::byte *shared,
                      size_t sharedBytes) {
  RelayedMpi::open({rank, size, localRank, localSize}, {shared, sharedBytes});
}

/// Fills `header` with the peer, the tag, the size and the address. Returns 0 at the end.
int gpipe_relay_next(int64_t *header) {
  std::optional<RelayedMpi::Outgoing> next = RelayedMpi::current()->nextToSend();
  if (!next)
    return 0;
  header[0] = next->peer;
  header[1] = next->tag;
  header[2] = std::ssize(next->bytes);
  header[3] = reinterpret_cast<int64_t>(next->bytes.data());
  return 1;
}

void gpipe_relay_sent(int hasFailed) { RelayedMpi::current()->noteSent(hasFailed != 0); }

void gpipe_relay_deliver(int peer, int tag, const char *bytes, size_t count) {
  RelayedMpi::current()->deliver(peer, tag, {bytes, count});
}

void gpipe_relay_leave() { RelayedMpi::current()->leave(); }
}
