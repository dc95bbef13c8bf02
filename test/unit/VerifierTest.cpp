// Compares the verifier, on random programs and their mutants, with an oracle that runs them.

#include "ScheduleTesting.h"

#include "Support/Offsets.h"
#include "Verify/Verifier.h"

#include "formats/Error.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>

namespace gpipe {
namespace {

using Task = RankListing::Task;
using Action = RankListing::Action;
using Buffer = RankListing::Buffer;

constexpr int64_t kUnit = kBufferAlignment;
constexpr int kLaunches = 3, kResidentFrame = 0, kAccumulatorFrame = 1;

struct Program {
  std::vector<RankListing> ranks;
  int microBatches;
};

/// Makes a valid program, with skips, shared weights and any kind of recomputation.
class Generator {
public:
  explicit Generator(std::mt19937 &random) : random(random) {
    using enum RunKind;
    std::string_view name = kScheduleNames[random() % kScheduleNames.size()];
    int ranks = 1 + random() % 4, recomputation = random() % 3;
    program = {std::vector<RankListing>(ranks), static_cast<int>(1 + random() % 5)};
    ScheduleForm form = formOf(name, ranks);
    PipelineCosts costs = randomCosts(form, random);
    RunKind summing = form.splitsBackward ? WeightGradient : Backward;
    costs.dependencies.push_back({0, summing, ranks - 1, Update, 5});
    schedule = buildSchedule(name, form, program.microBatches, costs);
    if (recomputation > 0)
      addRecomputation(schedule, /*exceptLast=*/recomputation == 2);

    for (RankListing &rank : program.ranks) {
      rank.frames.assign(program.microBatches, {0, kUnit});
      rank.buffers.push_back({Buffer::Resident, kResidentFrame, 0, kUnit});
      rank.accumulatorFrame = kAccumulatorFrame;
    }
    for (int chunk = 0; chunk < std::ssize(form.placement); ++chunk) {
      int rank = form.placement[chunk];
      int kept = addFlow(rank, fragment(Forward, chunk), {});
      if (recomputation > 0) {
        addFlow(rank, fragment(Forward, chunk), {fragment(Recompute, chunk)});
        int again = addFlow(rank, fragment(Recompute, chunk), {}, buffer(rank, kept).bytes);
        buffer(rank, again).original = std::exchange(kept, again);
      }
      buffer(rank, kept).readers = {fragment(Backward, chunk), fragment(summing, chunk)};
      addSum(rank, fragment(summing, chunk), fragment(Update, rank));
      addKeptWithScratch(rank, fragment(Forward, chunk), fragment(Backward, chunk),
                         fragment(summing, chunk));
    }
    for (auto [from, fromKind, to, toKind, latency] : costs.dependencies)
      if (toKind != Update && form.placement[from] == form.placement[to])
        addFlow(form.placement[to], fragment(fromKind, from), {fragment(toKind, to)});
    std::vector<Route> routes = routesOf(form, costs);
    for (Route &route : routes)
      addTransfer(route);

    std::vector<std::vector<TransferAction>> actions = orderTransfers(schedule, costs, routes);
    for (int rank = 0; rank < ranks; ++rank) {
      addActions(rank, actions[rank]);
      allocate(program.ranks[rank]);
    }
  }

  Program program;

private:
  Buffer &buffer(int rank, int number) { return program.ranks[rank].buffers[number]; }

  int addTask(int rank, Task task) {
    program.ranks[rank].tasks.push_back(std::move(task));
    return std::ssize(program.ranks[rank].tasks) - 1;
  }

  int addFrame(int rank) {
    for (std::vector<int64_t> &row : program.ranks[rank].frames)
      row.push_back(0);
    return std::ssize(program.ranks[rank].frames.front()) - 1;
  }

  /// Each fragment has scratch buffers, of which the first and last share their bytes.
  int fragment(RunKind kind, int chunk) {
    auto [entry, isNew] = fragments.try_emplace({kind, chunk});
    if (!isNew)
      return entry->second;
    bool updates = kind == RunKind::Update;
    int rank = updates ? chunk : schedule.placement[chunk], frame = addFrame(rank);
    int task = addTask(rank, {updates                      ? Task::Update
                              : kind == RunKind::Recompute ? Task::OptionalFragment
                                                           : Task::Fragment,
                              formatRun({kind, 0, chunk}, true), updates});
    program.ranks[rank].buffers.front().readers.push_back(task);
    for (int launch = 0; launch < kLaunches; ++launch)
      program.ranks[rank].buffers.push_back({Buffer::Transient,
                                             frame,
                                             launch % 2 * kUnit,
                                             kUnit,
                                             task,
                                             {},
                                             launch,
                                             std::min(launch + 1, kLaunches - 1)});
    return entry->second = task;
  }

  int addFlow(int rank, int writer, std::vector<int> readers, int64_t bytes = 0) {
    bytes = bytes > 0 ? bytes : static_cast<int64_t>(1 + random() % 3) * kUnit;
    program.ranks[rank].buffers.push_back(
        {Buffer::Transient, addFrame(rank), 0, bytes, writer, std::move(readers)});
    return std::ssize(program.ranks[rank].buffers) - 1;
  }

  /// The last launch writes it, and its readers' first launches read it. Before and after, it is
  /// scratch.
  void addKeptWithScratch(int rank, int writer, int reader, int lastReader) {
    Buffer &kept = buffer(rank, addFlow(rank, writer, {reader, lastReader}, kUnit));
    kept.firstLaunch = kept.lastLaunch = kLaunches - 1;
    kept.lastReads = {{reader, 0}, {lastReader, 0}};
    int64_t frame = kept.frame;
    std::vector<Buffer> &buffers = program.ranks[rank].buffers;
    buffers.push_back({Buffer::Transient, frame, 0, kUnit, writer, {}, 0, 1});
    buffers.push_back({Buffer::Transient, frame, 0, kUnit, lastReader, {}, 1, 2});
  }

  void addSum(int rank, int writer, int reader) {
    RankListing &listing = program.ranks[rank];
    listing.buffers.push_back({Buffer::Accumulator,
                               kAccumulatorFrame,
                               listing.accumulatorBytes,
                               kUnit,
                               writer,
                               {reader}});
    listing.accumulatorBytes += kUnit;
  }

  void addTransfer(Route &route) {
    int source = schedule.placement[route.producer.chunk];
    Task task{Task::Send,
              concat("transfer ", ends.size()),
              route.isPerStep,
              route.target,
              {{"f32", kUnit}}};
    int send = addTask(source, task),
        producer = fragment(route.producer.kind, route.producer.chunk);
    task.kind = Task::Receive;
    task.peer = source;
    int receive = addTask(route.target, task);
    ends.push_back({{source, send}, {route.target, receive}});

    std::vector<int> readers{send};
    if (route.producer.kind == RunKind::Forward && random() % 2 == 0) {
      route.keepers = {{{RunKind::Backward, route.producer.chunk}}};
      readers.push_back(fragment(RunKind::Backward, route.producer.chunk));
    }
    if (route.isPerStep)
      addSum(source, producer, send);
    else
      addFlow(source, producer, readers, kUnit);
    addFlow(route.target, receive, {fragment(route.readers[0].kind, route.readers[0].chunk)},
            kUnit);
  }

  void addActions(int rank, const std::vector<TransferAction> &transfers) {
    std::vector<Action> &actions = program.ranks[rank].actions;
    const std::vector<FragmentRun> &order = schedule.orders[rank];
    auto next = transfers.begin();
    for (size_t position = 0; position <= order.size(); ++position) {
      for (; next != transfers.end() && next->before == position; ++next)
        actions.push_back({next->verb == TransferAction::Post ? Action::Post : Action::Wait,
                           ends[next->route].at(rank), next->microBatch});
      if (position < order.size())
        actions.push_back({Action::Run, fragment(order[position].kind, order[position].chunk),
                           order[position].microBatch});
    }
  }

  void allocate(RankListing &rank) const {
    // By micro-batch and frame; and the frames that share their original's place.
    std::map<std::pair<int, int64_t>, Lifetime> lives;
    std::map<std::pair<int, int64_t>, int64_t> originals;
    for (const Buffer &buffer : rank.buffers)
      for (int position = 0; position < std::ssize(rank.actions); ++position) {
        auto [verb, task, microBatch, isWithinRun, isDeferred, isPaired] = rank.actions[position];
        if (buffer.kind != Buffer::Transient ||
            (task != buffer.writer && std::ranges::count(buffer.readers, task) == 0))
          continue;
        int64_t frame = buffer.frame;
        if (task != buffer.writer && !lives.contains({microBatch, frame}))
          frame = originals[{microBatch, frame}] = rank.buffers[buffer.original].frame;
        Lifetime &life = lives.try_emplace({microBatch, frame}, 0, position, 0).first->second;
        life.bytes = std::max(life.bytes, buffer.offset + buffer.bytes);
        life.last = position;
      }
    std::vector<Lifetime> blocks;
    blocks.reserve(lives.size());
    for (const auto &[cell, life] : lives)
      blocks.push_back(life);
    Offsets placed = assignOffsets(blocks);
    auto offset = placed.offsets.begin();
    for (const auto &[cell, life] : lives)
      rank.frames[cell.first][cell.second] = kUnit + rank.accumulatorBytes + *offset++;
    for (const auto &[cell, original] : originals)
      rank.frames[cell.first][cell.second] = rank.frames[cell.first][original];
    rank.arenaBytes = kUnit + rank.accumulatorBytes + placed.bytes;
  }

  std::mt19937 &random;
  Schedule schedule;
  std::map<std::pair<RunKind, int>, int> fragments;
  /// The task of each route on each of its ranks.
  std::vector<std::map<int, int>> ends;
};

/// Runs one rank with an arena whose cells say what was last written to them.
class Machine {
public:
  Machine(const RankListing &rank, int microBatches)
      : rank(rank), microBatches(microBatches), arena(rank.arenaBytes / kUnit) {}

  bool runsCorrectly() {
    forEachBuffer([&](int number, const Buffer &buffer) {
      if (buffer.kind != Buffer::Transient)
        write(number, 0, {number, 0});
    });
    for (auto [verb, task, microBatch, isWithinRun, isDeferred, isPaired] : rank.actions) {
      isCorrect &= !isUpdated || verb == Action::Wait;
      isUpdated |= rank.tasks[task].kind == Task::Update;
      if (verb == Action::Run)
        run(task, microBatch);
      else
        transfer(task, microBatch, verb == Action::Post);
      history[{task, microBatch}] += "RPW"[verb];
    }
    for (int task = 0; task < std::ssize(rank.tasks); ++task)
      for (int microBatch = 0; microBatch < microBatches; ++microBatch) {
        const Task &about = rank.tasks[task];
        const std::string &verbs = history[{task, microBatch}];
        bool isLeftOut = (about.isPerStep && microBatch + 1 < microBatches) ||
                         (about.kind == Task::OptionalFragment && verbs.empty());
        isCorrect &= verbs == (isLeftOut ? "" : about.isTransfer() ? "PW" : "R");
      }
    // The next step needs the weights too, and each accumulator must have been left where it is.
    forEachBuffer([&](int number, const Buffer &buffer) {
      if (buffer.kind != Buffer::Transient)
        expect(number, 0, {number, buffer.kind == Buffer::Accumulator ? microBatches : 0});
    });
    return isCorrect;
  }

private:
  /// A buffer, and its micro-batch or the count of terms in its accumulator.
  using Content = std::pair<int, int>;
  static constexpr int kArriving = -1000;

  template <typename Visit>
  void forEachBuffer(Visit visit) {
    for (int number = 0; number < std::ssize(rank.buffers); ++number)
      visit(number, rank.buffers[number]);
  }

  template <typename Visit>
  void forEachCell(int number, int microBatch, Visit visit) {
    const Buffer &buffer = rank.buffers[number];
    for (int64_t piece = 0; piece < buffer.bytes / kUnit; ++piece) {
      int64_t cell = (rank.frames[microBatch][buffer.frame] + buffer.offset) / kUnit + piece;
      isCorrect &= cell >= 0 && cell < std::ssize(arena);
      if (isCorrect)
        visit(arena[cell], piece);
    }
  }
  void write(int number, int microBatch, Content content) {
    forEachCell(number, microBatch,
                [&](auto &cell, int64_t piece) { cell = {content, piece + 1}; });
  }
  void expect(int number, int microBatch, Content content) {
    forEachCell(number, microBatch, [&](auto &cell, int64_t piece) {
      isCorrect &= cell == std::pair(content, piece + 1);
    });
  }

  bool runs(int task, int microBatch) const {
    return std::ranges::any_of(rank.actions, [&](Action action) {
      return action.task == task && action.microBatch == microBatch;
    });
  }

  void readInputs(int task, int microBatch, int launch = 0) {
    forEachBuffer([&](int number, const Buffer &buffer) {
      if (std::ranges::count(buffer.readers, task) == 0 ||
          (buffer.lastReads.contains(task) && buffer.lastReads.at(task) < launch))
        return;
      bool isRestored = buffer.original >= 0 && !runs(buffer.writer, microBatch);
      expect(number, microBatch,
             {isRestored ? buffer.original : number, buffer.kind == Buffer::Resident ? 0
                                                     : buffer.kind == Buffer::Accumulator
                                                         ? microBatches
                                                         : microBatch});
    });
  }

  void run(int task, int microBatch) {
    isCorrect &= latest[task] <= microBatch;
    latest[task] = microBatch;
    readInputs(task, microBatch);
    auto isScratch = [](const Buffer &buffer) {
      return buffer.readers.empty() && buffer.lastLaunch > 0;
    };
    for (int launch = 0; launch < kLaunches; ++launch) {
      forEachBuffer([&](int number, const Buffer &buffer) {
        if (buffer.writer != task || buffer.firstLaunch != launch)
          return;
        if (buffer.kind == Buffer::Accumulator)
          expect(number, microBatch, {number, microBatch});
        write(number, microBatch, {number, microBatch + (buffer.kind == Buffer::Accumulator)});
      });
      forEachBuffer([&](int number, const Buffer &buffer) {
        if (buffer.writer == task && buffer.kind == Buffer::Transient &&
            buffer.firstLaunch <= launch && (!isScratch(buffer) || launch <= buffer.lastLaunch))
          expect(number, microBatch, {number, microBatch});
      });
      readInputs(task, microBatch, launch);
    }
  }

  /// The data may move at any moment from the post to the wait.
  void transfer(int task, int microBatch, bool isPost) {
    readInputs(task, microBatch);
    forEachBuffer([&](int number, const Buffer &buffer) {
      if (buffer.writer != task)
        return;
      if (!isPost)
        expect(number, microBatch, {number, kArriving + microBatch});
      write(number, microBatch, {number, (isPost ? kArriving : 0) + microBatch});
    });
  }

  const RankListing &rank;
  int microBatches;
  std::vector<std::pair<Content, int64_t>> arena;
  std::map<std::pair<int, int>, std::string> history;
  std::map<int, int> latest;
  bool isCorrect = true, isUpdated = false;
};

/// Steps the ranks in turn, each with a queue of posted messages, until none can move.
bool communicatesCorrectly(const Program &program) {
  size_t count = program.ranks.size();
  std::vector<std::deque<Action>> left, queues(count);
  std::vector<std::set<std::pair<int, int>>> complete(count);
  left.reserve(count);
  for (const RankListing &rank : program.ranks)
    left.emplace_back(rank.actions.begin(), rank.actions.end());
  auto headOf = [&](size_t rank) { return program.ranks[rank].tasks[queues[rank].front().task]; };
  for (bool moved = true; std::exchange(moved, false);)
    for (size_t rank = 0; rank < count; ++rank) {
      if (!left[rank].empty()) {
        Action action = left[rank].front();
        if (action.verb == Action::Post)
          queues[rank].push_back(action);
        if (action.verb != Action::Wait ||
            complete[rank].contains({action.task, action.microBatch})) {
          left[rank].pop_front();
          moved = true;
        }
      }
      if (queues[rank].empty() || headOf(rank).kind != Task::Send)
        continue;
      size_t peer = headOf(rank).peer;
      if (queues[peer].empty() || headOf(peer).kind != Task::Receive ||
          headOf(peer).peer != static_cast<int>(rank))
        continue;
      if (headOf(rank).name != headOf(peer).name || headOf(rank).tensors != headOf(peer).tensors ||
          queues[rank].front().microBatch != queues[peer].front().microBatch)
        return false;
      for (size_t end : {rank, peer}) {
        complete[end].emplace(queues[end].front().task, queues[end].front().microBatch);
        queues[end].pop_front();
      }
      moved = true;
    }
  return std::ranges::all_of(left, &std::deque<Action>::empty);
}

bool oracleAccepts(const Program &program) {
  return communicatesCorrectly(program) &&
         std::ranges::all_of(program.ranks, [&](const RankListing &rank) {
           return Machine(rank, program.microBatches).runsCorrectly();
         });
}

/// Empty if the verifier accepts the program.
std::string objection(const Program &program) {
  try {
    verifyListings(program.ranks, program.microBatches);
    return "";
  } catch (const Error &error) {
    return error.what();
  }
}

enum class Mutation : uint8_t {
  Swap,
  Move,
  Drop,
  Repeat,
  Renumber,
  Message,
  Frame,
  Arena,
  Lifetime,
  Reader,
  Address
};

void mutate(Program &program, Mutation mutation, std::mt19937 &random) {
  auto any = [&](auto &items) { return items.begin() + random() % items.size(); };
  RankListing &rank = *any(program.ranks);
  auto action = any(rank.actions);
  Action copy = *action;
  Task &task = rank.tasks[copy.task];
  switch (mutation) {
  case Mutation::Swap:
    return std::iter_swap(action, std::min(action + 1, rank.actions.end() - 1));
  case Mutation::Move: {
    int64_t place = action - rank.actions.begin() + static_cast<int>(random() % 13) - 6;
    rank.actions.erase(action);
    rank.actions.insert(
        rank.actions.begin() + std::clamp<int64_t>(place, 0, std::ssize(rank.actions)), copy);
    return;
  }
  case Mutation::Drop:
    rank.actions.erase(action);
    return;
  case Mutation::Repeat:
    rank.actions.insert(any(rank.actions), copy);
    return;
  case Mutation::Renumber:
    action->microBatch = random() % program.microBatches;
    return;
  case Mutation::Message:
    if (task.isTransfer() && random() % 2 == 0)
      task.peer = random() % program.ranks.size();
    else if (task.isTransfer())
      task.tensors = {random() % 2 == 0 ? RankListing::Tensor{"i32", kUnit}
                                        : RankListing::Tensor{"f32", 4}};
    return;
  case Mutation::Frame:
    *any(*any(rank.frames)) =
        (static_cast<int64_t>(random() % (rank.arenaBytes / kUnit + 2)) - 1) * kUnit;
    return;
  case Mutation::Arena:
    rank.arenaBytes += (static_cast<int64_t>(random() % 3) - 1) * kUnit;
    return;
  case Mutation::Lifetime:
  case Mutation::Reader: {
    // Its two buffers of scratch come next.
    std::vector<Buffer *> candidates;
    for (Buffer &buffer : rank.buffers)
      if (!buffer.lastReads.empty())
        candidates.push_back(&buffer);
    Buffer *kept = *any(candidates);
    if (mutation == Mutation::Reader)
      kept[2].writer = random() % 2 == 0 ? kept->readers.front() : kept->writer;
    else if (random() % 2 == 0)
      kept->lastReads[*any(kept->readers)] = random() % kLaunches;
    else
      kept->firstLaunch = random() % kLaunches;
    return;
  }
  case Mutation::Address:
    any(rank.buffers)->offset += random() % 2 == 0 ? kUnit : -kUnit;
    return;
  }
}

TEST(Verifier, AgreesWithTheOracleOnMutants) {
  std::mt19937 random(5);
  std::map<Mutation, int> refused;
  int accepted = 0, cycles = 0;
  for (int trial = 0; trial < 400; ++trial) {
    Program valid = Generator(random).program;
    ASSERT_EQ(objection(valid), "") << "trial " << trial;
    ASSERT_TRUE(oracleAccepts(valid)) << "trial " << trial;
    for (int number = 0; number < 44; ++number) {
      auto mutation = static_cast<Mutation>(number % (static_cast<int>(Mutation::Address) + 1));
      Program mutant = valid;
      mutate(mutant, mutation, random);
      std::string message = objection(mutant);
      // A moved address can leave a hole in its frame, which the verifier counts as part of it.
      if (message.empty() || mutation != Mutation::Address) {
        ASSERT_EQ(message.empty(), oracleAccepts(mutant))
            << "trial " << trial << ", mutant " << number << ": " << message;
      }
      accepted += message.empty();
      refused[mutation] += !message.empty();
      cycles += message.find("for ever") != std::string::npos;
    }
  }
  for (auto [mutation, count] : refused)
    EXPECT_GT(count, 100) << static_cast<int>(mutation);
  EXPECT_GT(accepted, 1000);
  EXPECT_GT(cycles, 100);
}

// Each rank sends to the next before it receives, which only a buffered send survives.
TEST(Verifier, PrintsTheWaitCycleOfARing) {
  Program ring{{}, 1};
  for (int rank = 0; rank < 3; ++rank) {
    int previous = (rank + 2) % 3;
    ring.ranks.push_back({.tasks = {{Task::Send, concat("transfer ", rank), true, (rank + 1) % 3},
                                    {Task::Receive, concat("transfer ", previous), true, previous}},
                          .actions = {{Action::Post, 0, 0},
                                      {Action::Post, 1, 0},
                                      {Action::Wait, rank == 0 ? 1 : 0, 0},
                                      {Action::Wait, rank == 0 ? 0 : 1, 0}},
                          .frames = std::vector<std::vector<int64_t>>(1)});
  }
  EXPECT_EQ(objection(ring), "the ranks wait for each other for ever:\n"
                             "  rank 0 waits for the receive of transfer 2 from rank 2, which is "
                             "behind the send of transfer 0 to rank 1\n"
                             "  rank 1 waits for the send of transfer 1 to rank 2\n"
                             "  rank 2 waits for the send of transfer 2 to rank 0");
}

} // namespace
} // namespace gpipe
