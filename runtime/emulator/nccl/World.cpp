#include "emulator/nccl/World.h"

#include "emulator/Library.h"

#include <algorithm>
#include <array>

namespace gpipe::emulator::nccl {
namespace {

using Kind = Call::Kind;
using runtime::Processes;

/// By identifier: those that are forming, and under MPI those that may get letters.
std::map<std::string, std::shared_ptr<World>, std::less<>> worlds;
std::array<char, 1024> causeOfLastError{};

void checkMatch(const End &one, const End &other) {
  const Call &a = one.call, &b = other.call;
  auto mismatch = [&](const auto &...problem) {
    violation(a.describe(), one.place, ", and ", b.describe(), other.place, problem...);
  };
  if (a.bytes() != b.bytes() || (!a.isMessage() && a.kind != b.kind))
    mismatch("");
  if (a.ncclType != b.ncclType)
    mismatch(" of another type");
  if (a.isMessage() && a.message != b.message)
    mismatch(", but they mean different messages");
  if (!a.isMessage() && (a.reduction != b.reduction || a.peer != b.peer))
    mismatch(" with another operator or root");
  if (a.captured != b.captured)
    mismatch(", but only one of them is in a graph");
}

bool isReady(const End &end) { return end.reached && !(end.stream && end.stream->fault); }

std::tuple<int, Kind, int> connectionOf(const Call &call) {
  return call.isMessage() ? std::tuple(call.rank, call.kind, call.peer)
                          : std::tuple(call.rank, Kind::Barrier, 0);
}

} // namespace

std::string Call::describe() const {
  if (isMessage())
    return concat("rank ", rank, sends() ? " sends " : " receives ", bytes(), " bytes");
  return concat("rank ", rank, " joins the ", name(), " of ", bytes(), " bytes");
}

std::shared_ptr<World> World::find(const std::string &id, int ranks) {
  std::shared_ptr<World> &world = worlds[id];
  if (!world)
    world = std::make_shared<World>(id, ranks);
  return world->ranks == ranks ? world : nullptr;
}

void Member::fail(ncclResult_t status, const std::string &cause) {
  error = status;
  causeOfLastError.fill('\0');
  cause.copy(causeOfLastError.data(), causeOfLastError.size() - 1);
}

const char *lastError() { return causeOfLastError.data(); }

void World::join(int rank, std::string gpu) {
  members[rank] = {currentDevice(), std::move(gpu), currentHost()};
  Processes *processes = Processes::current();
  if (!processes) {
    if (isComplete()) // An identifier serves once.
      worlds.erase(id);
    return;
  }
  Packet letter = letterOf(News::Joined);
  letter.put(rank);
  letter.put(processes->world().rank());
  letter.putText(members[rank].gpu);
  for (int process = 0; process < processes->world().size(); ++process)
    if (process != processes->world().rank())
      processes->sendLetter(process, letter.bytes);
}

void World::leave(int rank) {
  Member &self = members.at(rank);
  self.silent = self.aborted = self.hasLeft = true;
  Packet letter = letterOf(News::Left);
  letter.put(rank);
  for (const auto &[other, member] : members)
    if (!member.host)
      Processes::current()->sendLetter(member.process, letter.bytes);
}

bool World::awaitsOtherProcesses() const {
  return std::ranges::any_of(
      members, [](const auto &entry) { return !entry.second.host && !entry.second.hasLeft; });
}

void World::forget() {
  if (Processes::current())
    worlds.erase(id);
}

bool World::connect(const Call &call) {
  if (!connections.insert(connectionOf(call)).second)
    return false;
  Packet letter = letterOf(News::Connected);
  letter.put(call);
  tellPeers(call, letter);
  noteChange();
  return true;
}

std::optional<int> World::absentPeer(const Call &call) const {
  if (call.isMessage()) {
    bool came =
        connections.contains({call.peer, call.sends() ? Kind::Receive : Kind::Send, call.rank});
    return came ? std::nullopt : std::optional(call.peer);
  }
  for (int rank = 0; rank < ranks; ++rank)
    if (!connections.contains({rank, Kind::Barrier, 0}))
      return rank;
  return std::nullopt;
}

void World::enqueue(const std::shared_ptr<End> &end) {
  const Call &call = end->call;
  if (call.isMessage()) {
    Channel &channel = channels[call.direction()];
    (call.sends() ? channel.sends : channel.receives).push_back(end);
  } else {
    end->ordinal = members.at(call.rank).collectives++;
    rounds[end->ordinal][call.rank] = end;
  }
}

void World::reach(End &end) {
  const Call &call = end.call;
  std::span<const std::byte> input = call.inputOf(call.rank, ranks);
  end.reached = true;
  end.clock = end.stream->clock;
  end.input.assign(reinterpret_cast<const char *>(input.data()), input.size());
  if (Processes::current() && call.kind != Kind::Receive && !members.at(call.rank).silent) {
    Packet letter = letterOf(News::Reached);
    letter.put(call);
    letter.putText(end.place);
    letter.putText(end.input);
    tellPeers(call, letter);
  }
  advance(end);
}

void World::advance(const End &end) {
  if (end.call.isMessage())
    deliver(end.call.direction());
  else
    complete(end.ordinal);
}

/// Moves every message whose two ends have been reached.
void World::deliver(std::pair<int, int> direction) {
  if (members.at(direction.first).silent || members.at(direction.second).silent)
    return;
  auto &[sends, receives] = channels[direction];
  for (; !sends.empty() && !receives.empty(); sends.pop_front(), receives.pop_front()) {
    End &send = *sends.front(), &receive = *receives.front();
    if (!isReady(send) || !isReady(receive))
      return;
    checkMatch(send, receive);
    send.input.copy(static_cast<char *>(receive.call.output), send.input.size());
    // Not the other way too: a real send may finish before its receive starts.
    receive.stream->clock.join(send.clock);
    send.complete = receive.complete = true;
    Packet receipt = letterOf(News::Received);
    receipt.put(receive.call);
    tellPeers(receive.call, receipt);
    count("nccl-message");
  }
}

void World::complete(uint64_t ordinal) {
  const Round &round = rounds.at(ordinal);
  auto isPresent = [&](const auto &entry) {
    return isReady(*entry.second) && !members.at(entry.first).silent;
  };
  if (std::ranges::count_if(round, isPresent) < ranks)
    return;
  std::vector<std::string_view> inputs;
  for (const auto &[rank, end] : round) {
    checkMatch(*round.at(0), *end);
    inputs.emplace_back(end->input);
  }
  for (const auto &[rank, end] : round) {
    if (!end->stream)
      continue;
    computeCollective(end->call, inputs);
    // A rank is ordered only after those whose data it gets.
    for (const auto &[source, other] : round)
      if (!other->input.empty() && !end->call.outputOf(rank, ranks).empty())
        end->stream->clock.join(other->clock);
    end->complete = true;
  }
  rounds.erase(ordinal);
  count("nccl-collective");
}

Obstacle World::obstacleOf(const End &end) const {
  const Call &call = end.call;
  int peer = call.peer;
  std::shared_ptr<End> other;
  if (call.isMessage()) {
    const Channel &channel = channels.at(call.direction());
    if (const auto &others = call.sends() ? channel.receives : channel.sends; !others.empty())
      other = others.front();
  } else {
    const Round &round = rounds.at(end.ordinal);
    for (peer = 0; peer + 1 < ranks && round.contains(peer) && round.at(peer)->reached;)
      ++peer;
    other = round.contains(peer) ? round.at(peer) : nullptr;
  }
  Obstacle obstacle{concat("rank ", peer,
                           !call.isMessage() ? concat(" to join the ", call.name())
                           : call.sends()    ? " to receive"
                                             : " to send")};
  if (std::ranges::any_of(members, [&](const auto &entry) {
        return entry.second.silent &&
               (!call.isMessage() || entry.first == call.rank || entry.first == peer);
      }))
    return obstacle;
  if (other)
    obstacle.stream = other->stream;
  else
    obstacle.host = members.at(peer).host;
  return obstacle;
}

Packet World::letterOf(News news) const {
  Packet letter;
  letter.putText(id);
  letter.put(ranks);
  letter.put(news);
  return letter;
}

void World::tellPeers(const Call &call, const Packet &letter) const {
  for (const auto &[rank, member] : members)
    if (!member.host && (!call.isMessage() || rank == call.peer))
      Processes::current()->sendLetter(member.process, letter.bytes);
}

bool World::readLetters() {
  bool anyCame = false;
  while (std::optional<std::string> text =
             Processes::current() ? Processes::current()->takeLetter() : std::nullopt) {
    anyCame = true;
    noteChange();
    PacketReader letter{*text};
    std::string id(letter.takeText());
    auto ranks = letter.take<int>();
    auto news = letter.take<News>();
    if (news != News::Joined && !worlds.contains(id))
      continue;
    std::shared_ptr<World> world = find(id, ranks);
    if (!world)
      violation("the ranks of a communicator disagree on its size");
    world->read(news, letter);
  }
  return anyCame;
}

void World::read(News news, PacketReader letter) {
  if (news == News::Joined) {
    auto rank = letter.take<int>();
    members[rank] = {.device = -1, .process = letter.take<int>()};
    members[rank].gpu = letter.takeText();
    return;
  }
  if (news == News::Left) {
    members.at(letter.take<int>()).hasLeft = true;
    return;
  }
  auto call = letter.take<Call>();
  if (news == News::Connected) {
    connections.insert(connectionOf(call));
  } else if (news == News::Received) {
    auto &sends = channels.at(call.direction()).sends;
    sends.front()->complete = true;
    sends.pop_front();
  } else {
    auto end = std::make_shared<End>(End{call, nullptr, std::string(letter.takeText()), true});
    end->input = letter.takeText();
    enqueue(end);
    advance(*end);
  }
}

} // namespace gpipe::emulator::nccl
