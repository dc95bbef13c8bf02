// Verifies one rank's memory in two steps: the buffers inside each frame, once, and then each
// micro-batch's copy of a frame, as a whole, inside the arena.

#include "Verify/Spans.h"

#include "formats/Error.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <ranges>
#include <set>

namespace gpipe {
namespace {

using Buffer = RankListing::Buffer;

/// Some bytes, from one moment to another, both included.
struct Claim {
  int64_t start, bytes;
  int first, last;
  size_t owner;
};

using Collision = std::optional<std::pair<size_t, size_t>>;

/// The claims that hold at one moment, which never overlap.
class Occupancy {
public:
  /// Takes the bytes, whatever the claim's moments, or gives the two owners that want them.
  Collision take(const Claim &claim) {
    if (claim.bytes == 0)
      return std::nullopt;
    auto next = held.lower_bound(claim.start + claim.bytes);
    if (next != held.begin())
      if (const Claim &other = std::prev(next)->second; other.start + other.bytes > claim.start)
        return std::pair(other.owner, claim.owner);
    held.emplace_hint(next, claim.start, claim);
    return std::nullopt;
  }

  /// Takes and releases each claim in its time.
  Collision play(std::vector<Claim> claims) {
    std::erase_if(claims, [](const Claim &claim) { return claim.bytes == 0; });
    std::vector<Claim> endings = claims;
    std::ranges::stable_sort(claims, {}, &Claim::first);
    std::ranges::sort(endings, {}, &Claim::last);
    auto ending = endings.begin();
    for (const Claim &claim : claims) {
      for (; ending->last < claim.first; ++ending)
        held.erase(ending->start);
      if (Collision collision = take(claim))
        return collision;
    }
    for (; ending != endings.end(); ++ending)
      held.erase(ending->start);
    return std::nullopt;
  }

private:
  std::map<int64_t, Claim> held;
};

class BufferVerifier {
public:
  BufferVerifier(const RankListing &rank, const Spans &spans, int microBatches)
      : rank(rank), spans(spans), microBatches(microBatches),
        frames(rank.frames.empty() ? 0 : rank.frames.front().size()), written(rank.tasks.size()),
        isOriginal(rank.buffers.size()) {
    if (std::ssize(rank.frames) != microBatches)
      throw Error("the table of frames has ", rank.frames.size(), " rows for ", microBatches,
                  " micro-batches");
    for (size_t number = 0; number < rank.buffers.size(); ++number)
      addBuffer(number);
  }

  void verify() {
    for (const Frame &frame : frames)
      verifyAddresses(frame);
    std::vector<Claim> claims;
    for (int microBatch = 0; microBatch < microBatches; ++microBatch)
      claimFrames(microBatch, claims);
    auto describeCopy = [&](size_t cell) {
      return describeFrame(cell % frames.size(), cell / frames.size());
    };
    if (Collision collision = Occupancy().play(std::move(claims)))
      throw Error(describeCopy(collision->second), " overwrites ", describeCopy(collision->first),
                  ", which is still live");
  }

private:
  struct Frame {
    std::vector<size_t> buffers;
    int64_t bytes = 0;
    bool lastsTheStep = false;
    /// The readers of what each task writes, for accumulators and for the rest.
    std::map<std::pair<int, bool>, std::set<int>> flows;
  };

  std::string describeBuffer(const Buffer &buffer) const {
    return concat(buffer.kind == Buffer::Resident      ? "a weight or constant"
                  : buffer.kind == Buffer::Accumulator ? "an accumulator of "
                                                       : "a result of ",
                  buffer.writer < 0 ? "" : rank.tasks[buffer.writer].name, " (", buffer.bytes,
                  " bytes at ", buffer.offset, " in frame ", buffer.frame, ")");
  }

  std::string describeFrame(size_t number, size_t microBatch) const {
    const Frame &frame = frames[number];
    std::string where = concat(" (", frame.bytes, " bytes at ", rank.frames[microBatch][number]);
    if (frame.lastsTheStep)
      return concat("frame ", number, where, ", for the whole step)");
    return concat("frame ", number, " of micro-batch ", microBatch, where, ", from ",
                  rank.tasks[frame.flows.begin()->first.first].name, ")");
  }

  void addBuffer(size_t number) {
    const Buffer &buffer = rank.buffers[number];
    int64_t room = rank.isStore(buffer.frame) ? rank.storeBytes[buffer.frame] : rank.arenaBytes;
    if (buffer.frame < 0 || buffer.frame >= std::ssize(frames) || buffer.offset < 0 ||
        room < buffer.bytes || buffer.offset > room - buffer.bytes)
      throw Error(describeBuffer(buffer), " is outside the rank's memory");
    bool accumulates = buffer.kind == Buffer::Accumulator,
         lastsTheStep = buffer.kind != Buffer::Transient;
    if (accumulates != (buffer.frame == rank.accumulatorFrame) ||
        (accumulates && buffer.offset + buffer.bytes > rank.accumulatorBytes))
      throw Error(describeBuffer(buffer), accumulates ? " is not" : " is",
                  " zeroed before each step");
    Frame &frame = frames[buffer.frame];
    if ((!frame.buffers.empty() || rank.isStore(buffer.frame)) &&
        lastsTheStep != (frame.lastsTheStep || rank.isStore(buffer.frame)))
      throw Error("frame ", buffer.frame, " mixes buffers of the step and of one micro-batch");
    frame.buffers.push_back(number);
    frame.bytes =
        std::max(frame.bytes, accumulates ? rank.accumulatorBytes : buffer.offset + buffer.bytes);
    frame.lastsTheStep = lastsTheStep;
    if (buffer.writer >= 0) {
      frame.flows[{buffer.writer, accumulates}].insert(buffer.readers.begin(),
                                                       buffer.readers.end());
      written[buffer.writer].push_back(number);
    }
    if (buffer.original >= 0)
      isOriginal[buffer.original] = true;
  }

  bool isScratch(size_t number) const {
    const Buffer &buffer = rank.buffers[number];
    return buffer.kind == Buffer::Transient && buffer.readers.empty() && !isOriginal[number] &&
           !rank.tasks[buffer.writer].isTransfer();
  }

  /// Whether one task has ended before the other starts, in each micro-batch that has both.
  bool precedes(int earlier, int later) const {
    return std::ranges::equal(spans[earlier], spans[later], [](Span one, Span other) {
      return !one.happens() || !other.happens() || one.last < other.first;
    });
  }

  /// The launches of a fragment during which a buffer that is not its scratch must stay whole.
  Claim claimDuring(int fragment, size_t number, const std::set<int> &finished) const {
    constexpr int kEnd = std::numeric_limits<int>::max();
    const Buffer &buffer = rank.buffers[number];
    Claim claim{buffer.offset, buffer.bytes, -1, kEnd, number};
    if (isOriginal[number] || buffer.kind != Buffer::Transient)
      return claim;
    if (buffer.writer == fragment)
      claim.first = buffer.firstLaunch;
    else if (auto read = buffer.lastReads.find(fragment);
             read != buffer.lastReads.end() && std::ranges::all_of(buffer.readers, [&](int reader) {
               return reader == fragment || finished.contains(reader);
             }))
      claim.last = read->second;
    return claim;
  }

  /// Only scratch shares bytes: with its fragment's other scratch, with what that fragment has yet
  /// to write, and with what it is the last to read.
  void verifyAddresses(const Frame &frame) const {
    auto report = [&](Collision collision) {
      if (collision)
        throw Error(describeBuffer(rank.buffers[collision->second]), " overwrites ",
                    describeBuffer(rank.buffers[collision->first]), ", which is still live");
    };
    Occupancy occupancy;
    std::map<int, std::vector<Claim>> scratch;
    std::vector<size_t> shared;
    std::set<int> users;
    for (size_t number : frame.buffers) {
      const Buffer &buffer = rank.buffers[number];
      Claim claim{buffer.offset, buffer.bytes, buffer.firstLaunch, buffer.lastLaunch, number};
      if (isScratch(number)) {
        scratch[buffer.writer].push_back(claim);
      } else {
        report(occupancy.take(claim));
        shared.push_back(number);
        users.insert(buffer.readers.begin(), buffer.readers.end());
      }
    }
    for (auto &[fragment, claims] : scratch) {
      for (int other : std::views::keys(scratch))
        if (other < fragment && !precedes(other, fragment) && !precedes(fragment, other))
          throw Error(rank.tasks[other].name, " and ", rank.tasks[fragment].name,
                      " have scratch in one frame, and no order");
      std::set<int> finished;
      std::ranges::copy_if(users, std::inserter(finished, finished.end()),
                           [&, last = fragment](int user) { return precedes(user, last); });
      for (size_t number : shared)
        claims.push_back(claimDuring(fragment, number, finished));
      report(Occupancy().play(std::move(claims)));
    }
  }

  /// Checks that the readers of one micro-batch follow the writer, and gives the last one's end.
  template <typename Tasks>
  int verifyReaders(const Tasks &readers, int microBatch, int writer, int writtenIn) const {
    Span writing = spans[writer][writtenIn];
    int last = writing.last;
    for (int reader : readers) {
      Span reading = spans[reader][microBatch];
      if (reading.happens() && (!writing.happens() || reading.first < writing.last))
        throw Error(describeTask(rank.tasks[reader], microBatch),
                    " starts before it has its input from ",
                    describeTask(rank.tasks[writer], writtenIn));
      last = std::max(last, reading.last);
    }
    return last;
  }

  /// The readers of a fragment that is left out keep the originals of its results alive.
  void substituteOriginals(int fragment, int microBatch, std::vector<Span> &lives) const {
    auto cAddress = [&](const Buffer &buffer) {
      return static_cast<uint64_t>(rank.frames[microBatch][buffer.frame]) + buffer.offset;
    };
    for (size_t number : written[fragment]) {
      const Buffer &buffer = rank.buffers[number];
      if (buffer.kind == Buffer::Transient && buffer.readers.empty())
        continue;
      const Buffer *original = buffer.original < 0 ? nullptr : &rank.buffers[buffer.original];
      if (!original || original->kind != Buffer::Transient || original->bytes != buffer.bytes ||
          cAddress(*original) != cAddress(buffer))
        throw Error(describeTask(rank.tasks[fragment], microBatch),
                    " never happens, and no original stands in for ", describeBuffer(buffer));
      int &last = lives[original->frame].last;
      last =
          std::max(last, verifyReaders(buffer.readers, microBatch, original->writer, microBatch));
    }
  }

  /// From each frame's first write in the micro-batch to its last read.
  std::vector<Span> findLives(int microBatch) const {
    std::vector<Span> lives(frames.size());
    for (size_t number = 0; number < frames.size(); ++number)
      for (const auto &[flow, readers] : frames[number].flows) {
        auto [writer, accumulates] = flow;
        int writtenIn = accumulates ? microBatches - 1 : microBatch;
        Span writing = spans[writer][writtenIn], &life = lives[number];
        if (!writing.happens() && rank.tasks[writer].kind == RankListing::Task::OptionalFragment)
          continue;
        life.last = std::max(life.last, verifyReaders(readers, microBatch, writer, writtenIn));
        if (writing.happens() && (!life.happens() || writing.first < life.first))
          life.first = writing.first;
      }
    for (int task = 0; task < std::ssize(rank.tasks); ++task)
      if (rank.tasks[task].kind == RankListing::Task::OptionalFragment &&
          !spans[task][microBatch].happens())
        substituteOriginals(task, microBatch, lives);
    return lives;
  }

  void claimFrames(int microBatch, std::vector<Claim> &claims) const {
    std::vector<Span> lives = findLives(microBatch);
    for (size_t number = 0; number < frames.size(); ++number) {
      const Frame &frame = frames[number];
      int64_t start = rank.frames[microBatch][number];
      if (frame.bytes == 0 || rank.isStore(static_cast<int64_t>(number)))
        continue;
      if (frame.lastsTheStep && start != rank.frames.front()[number])
        throw Error("frame ", number, " lasts for the whole step, but moves in micro-batch ",
                    microBatch);
      if (frame.lastsTheStep ? microBatch > 0 : !lives[number].happens())
        continue;
      if (start < 0 || start > rank.arenaBytes - frame.bytes)
        throw Error(describeFrame(number, microBatch), " is outside the arena of ", rank.arenaBytes,
                    " bytes");
      Span life =
          frame.lastsTheStep ? Span{-1, static_cast<int>(rank.actions.size())} : lives[number];
      claims.push_back(
          {start, frame.bytes, life.first, life.last, microBatch * frames.size() + number});
    }
  }

  const RankListing &rank;
  const Spans &spans;
  int microBatches;
  std::vector<Frame> frames;
  /// The buffers of each task.
  std::vector<std::vector<size_t>> written;
  std::vector<bool> isOriginal;
};

} // namespace

void verifyBuffers(const RankListing &rank, const Spans &spans, int microBatches) {
  BufferVerifier(rank, spans, microBatches).verify();
}

} // namespace gpipe
