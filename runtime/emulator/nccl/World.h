// What the ranks of one NCCL communicator share. Nothing is buffered: a call holds its stream until
// the matching calls run. Under MPI each process has a copy, which letters keep current. Callers
// hold the machine's lock.

#pragma once

#include "comm/Packet.h"
#include "comm/Processes.h"
#include "emulator/Streams.h"

#include <map>
#include <nccl.h>
#include <optional>
#include <set>

namespace gpipe::emulator::nccl {

using runtime::Packet;
using runtime::PacketReader;

/// One call of NCCL. Unless it reduces, it counts bytes.
struct Call : runtime::Call {
  int rank;
  ncclDataType_t ncclType;
  std::optional<int64_t> message;
  bool captured = false;

  bool sends() const { return kind == Kind::Send; }
  std::pair<int, int> direction() const {
    return sends() ? std::pair(rank, peer) : std::pair(peer, rank);
  }
  std::string describe() const;
};

/// A call that is on a stream, or on that of another process.
struct End {
  Call call;
  /// Null in another process.
  std::shared_ptr<Stream> stream;
  std::string place;
  bool reached = false, complete = false;
  /// Its stream's clock and its input, when it was reached.
  Clock clock;
  std::string input;
  /// Of a collective: how many its rank made before.
  uint64_t ordinal = 0;
};

struct Member {
  int device;
  /// What NCCL tells GPUs apart by: a host's identity, and a place on its bus.
  std::string gpu;
  /// Null in another process.
  std::shared_ptr<Host> host;
  int process = 0;
  ncclResult_t error = ncclSuccess;
  /// A rank that has failed moves no more data.
  bool silent = false, aborted = false;
  /// Whether it has begun to abort or to destroy the communicator.
  bool hasLeft = false;
  uint64_t collectives = 0;

  /// `cause` becomes NCCL's last error.
  void fail(ncclResult_t status, const std::string &cause);
};

/// That of `ncclGetLastError`.
const char *lastError();

class World {
public:
  /// Null if `id` is taken by a world of another size.
  static std::shared_ptr<World> find(const std::string &id, int ranks);
  /// Returns whether any came.
  static bool readLetters();

  World(std::string id, int ranks) : ranks(ranks), id(std::move(id)) {}

  void join(int rank, std::string gpu);
  void leave(int rank);
  /// Whether a member in another process has yet to leave.
  bool awaitsOtherProcesses() const;
  /// No more letters are read.
  void forget();
  bool isComplete() const { return std::ssize(members) == ranks; }

  /// A host has made this call. Returns whether it is the first that needs its connection.
  bool connect(const Call &call);
  /// A rank whose host has yet to make a call that connects with this one.
  std::optional<int> absentPeer(const Call &call) const;

  /// It is on its stream.
  void enqueue(const std::shared_ptr<End> &end);
  void reach(End &end);
  Obstacle obstacleOf(const End &end) const;

  const int ranks;
  std::map<int, Member> members;

private:
  enum class News : uint8_t { Joined, Connected, Reached, Received, Left };

  /// One direction between two ranks.
  struct Channel {
    std::deque<std::shared_ptr<End>> sends, receives;
  };
  /// One collective, by rank.
  using Round = std::map<int, std::shared_ptr<End>>;

  Packet letterOf(News news) const;
  /// Sends it to those of the call's other ranks that are in other processes.
  void tellPeers(const Call &call, const Packet &letter) const;
  void read(News news, PacketReader letter);
  void advance(const End &end);
  void deliver(std::pair<int, int> direction);
  void complete(uint64_t ordinal);

  std::string id;
  std::map<std::pair<int, int>, Channel> channels;
  std::map<uint64_t, Round> rounds;
  /// The rank, kind and peer of calls that hosts have made. All collectives count as a barrier.
  std::set<std::tuple<int, Call::Kind, int>> connections;
};

/// Writes the output of one rank's call, from all ranks' inputs.
void computeCollective(const Call &call, std::span<const std::string_view> inputs);

} // namespace gpipe::emulator::nccl
