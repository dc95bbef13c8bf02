#include "comm/SharedMemoryMpi.h"

#include "formats/Error.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <optional>
#include <sys/mman.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <utility>
#include <vector>

namespace gpipe::runtime {

/// Zeroed, and taken from the host only where it is touched.
template <typename Element>
static std::span<Element> mapShared(size_t count) {
  void *start = ::mmap(nullptr, count * sizeof(Element), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED)
    throw Error("the host cannot spare the memory that the processes would share");
  return {static_cast<Element *>(start), count};
}

/// A ring carries a header and then the contents of each message. The receiver takes all in as they
/// come, so that none holds up those of another tag.
class SharedMemoryMpi::End final : public Mpi {
public:
  explicit End(SharedMemoryMpi &board)
      : board(board), own(board.members[board.rank]), peers(board.size) {}

  const char *start(Place &place, unsigned, void (*)(void *), void *) override {
    place = {board.rank, board.size, board.rank, board.size};
    return nullptr;
  }

  void *share(const void *contents, size_t bytes) override {
    if (bytes > kMostSharedBytes)
      return nullptr;
    std::memcpy(&board.shared[board.rank * bytes], contents, bytes);
    own.hasShared = true;
    for (const Member &member : board.members)
      for (; !member.hasShared; std::this_thread::sleep_for(std::chrono::milliseconds(1)))
        if (member.isLost)
          return nullptr;
    return board.shared.data();
  }

  void post(uint64_t ticket, bool sends, void *buffer, int bytes, int peer, int tag) override {
    Posting posting{ticket, {tag, bytes}, static_cast<std::byte *>(buffer)};
    if (sends) {
      peers[peer].sends.push_back(posting);
      send(peer);
    } else {
      peers[peer].receives[tag].push_back(posting);
      match(peers[peer], tag);
    }
  }

  void postMaximum(uint64_t ticket, int *value) override {
    own.values[own.rounds % 2] = *value;
    ++own.rounds;
    maximum = {ticket, value};
  }

  void cancel(uint64_t ticket) override {
    for (Peer &peer : peers)
      for (auto &[tag, receives] : peer.receives)
        if (std::erase_if(receives, [&](const Posting &each) { return each.ticket == ticket; }))
          completed.push_back({.ticket = ticket, .isCancelled = true});
  }

  bool poll(Completion &completion) override {
    if (completed.empty())
      advance();
    if (completed.empty())
      return false;
    completion = completed.front();
    completed.pop_front();
    return true;
  }

  bool probe(int tag, int &peer, int &bytes) override {
    advance();
    for (peer = 0; peer < board.size; ++peer)
      if (const std::deque<Contents> &arrivals = peers[peer].arrivals[tag]; !arrivals.empty()) {
        bytes = static_cast<int>(arrivals.front().size());
        return true;
      }
    return false;
  }

  /// The parent then ends the others.
  void abort(int status) override { ::_exit(status); }

  void release() override {
    own.hasLeft = true;
    delete this;
  }

private:
  using Contents = std::vector<std::byte>;

  struct Header {
    int tag, bytes;
  };

  struct Posting {
    uint64_t ticket;
    Header header;
    std::byte *buffer;
  };

  struct Peer {
    std::deque<Posting> sends;
    /// By tag. One of each two is empty.
    std::map<int, std::deque<Posting>> receives;
    std::map<int, std::deque<Contents>> arrivals;
    /// How far the oldest send has come, and the message that is arriving.
    size_t headerSent = 0, contentsSent = 0, headerReceived = 0, contentsReceived = 0;
    Header header{};
    Contents contents;
    /// Once it is lost.
    std::string fate;
  };

  void advance() {
    for (int rank = 0; rank < board.size; ++rank) {
      bool isLost = board.members[rank].isLost; // Read first, since its last words still count.
      send(rank);
      receive(rank);
      if (isLost)
        giveUp(rank);
    }
    finishMaximum();
  }

  /// Moves `bytes` on from `done`, into or out of a ring. Returns whether all have been moved.
  bool move(bool sends, int peer, std::span<std::byte> bytes, size_t &done) {
    size_t index = sends ? board.rank * board.size + peer : peer * board.size + board.rank;
    Ring &ring = board.rings[index];
    std::atomic<uint64_t> &position = sends ? ring.written : ring.read;
    while (done < bytes.size()) {
      size_t held = ring.written - ring.read, offset = position % kRingBytes;
      size_t count =
          std::min({sends ? kRingBytes - held : held, kRingBytes - offset, bytes.size() - done});
      if (count == 0)
        return false;
      std::byte *inside = &board.buffers[index * kRingBytes + offset], *outside = &bytes[done];
      std::memcpy(sends ? inside : outside, sends ? outside : inside, count);
      position += count;
      done += count;
    }
    return true;
  }

  static std::span<std::byte> bytesOf(Header &header) {
    return std::as_writable_bytes(std::span(&header, 1));
  }

  void send(int rank) {
    for (Peer &peer = peers[rank]; !peer.sends.empty(); peer.sends.pop_front()) {
      auto &[ticket, header, buffer] = peer.sends.front();
      if (board.members[rank].isLost || !move(true, rank, bytesOf(header), peer.headerSent) ||
          !move(true, rank, {buffer, static_cast<size_t>(header.bytes)}, peer.contentsSent))
        return;
      peer.headerSent = peer.contentsSent = 0;
      completed.push_back({ticket});
    }
  }

  void receive(int rank) {
    for (Peer &peer = peers[rank]; move(false, rank, bytesOf(peer.header), peer.headerReceived);) {
      peer.contents.resize(peer.header.bytes);
      if (!move(false, rank, peer.contents, peer.contentsReceived))
        return;
      peer.headerReceived = peer.contentsReceived = 0;
      peer.arrivals[peer.header.tag].push_back(std::exchange(peer.contents, {}));
      match(peer, peer.header.tag);
    }
  }

  void match(Peer &peer, int tag) {
    std::deque<Posting> &receives = peer.receives[tag];
    std::deque<Contents> &arrivals = peer.arrivals[tag];
    for (; !receives.empty() && !arrivals.empty(); receives.pop_front(), arrivals.pop_front()) {
      auto [ticket, room, buffer] = receives.front();
      auto bytes = static_cast<int>(arrivals.front().size());
      std::copy_n(arrivals.front().begin(), std::min(bytes, room.bytes), buffer);
      completed.push_back({.ticket = ticket, .bytes = bytes, .isTooLong = bytes > room.bytes});
    }
  }

  const char *fateOf(int rank) {
    int status = board.members[rank].status;
    if (std::string &fate = peers[rank].fate; fate.empty())
      fate = WIFSIGNALED(status)
                 ? concat("rank ", rank, " was ended by signal ", WTERMSIG(status))
                 : concat("rank ", rank, " exited with status ", WEXITSTATUS(status));
    return peers[rank].fate.c_str();
  }

  void giveUp(int rank) {
    auto fail = [&](std::deque<Posting> &postings) {
      for (const Posting &posting : std::exchange(postings, {}))
        completed.push_back({.ticket = posting.ticket, .error = fateOf(rank)});
    };
    fail(peers[rank].sends);
    for (auto &[tag, receives] : peers[rank].receives)
      fail(receives);
  }

  void finishMaximum() {
    if (!maximum)
      return;
    auto [ticket, value] = *maximum;
    Completion completion{ticket};
    bool isComplete = true;
    for (int rank = 0; rank < board.size; ++rank) {
      const Member &member = board.members[rank];
      if (bool isLost = member.isLost; member.rounds >= own.rounds)
        *value = std::max(*value, member.values[(own.rounds - 1) % 2]);
      else if (isLost)
        completion.error = fateOf(rank);
      else
        isComplete = false;
    }
    if (isComplete || completion.error) {
      completed.push_back(completion);
      maximum.reset();
    }
  }

  SharedMemoryMpi &board;
  Member &own;
  std::vector<Peer> peers;
  std::optional<std::pair<uint64_t, int *>> maximum;
  std::deque<Completion> completed;
};

SharedMemoryMpi::SharedMemoryMpi(int size)
    : size(size), members(mapShared<Member>(size)),
      rings(mapShared<Ring>(members.size() * members.size())),
      buffers(mapShared<std::byte>(rings.size() * kRingBytes)),
      shared(mapShared<std::byte>(members.size() * kMostSharedBytes)) {}

Mpi *SharedMemoryMpi::connect() { return new End(*this); }

void SharedMemoryMpi::noteEnd(int ended, int status) {
  members[ended].status = status;
  members[ended].isLost = !members[ended].hasLeft;
}

} // namespace gpipe::runtime
