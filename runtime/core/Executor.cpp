#include "core/Executor.h"

#include "core/Residents.h"
#include "core/Tallies.h"
#include "formats/Mapping.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>

namespace gpipe::runtime {

Executor::Executor(const Session &session, const Pipelines &pipelines)
    : session(session), pipelines(pipelines),
      exchange(Processes::current() ? std::make_unique<ProcessExchange>(session) : nullptr),
      memories(worldSize(session.pipeline)),
      team(exchange ? 1 : worldSize(session.pipeline), [this] { stopAll(); }) {
  try {
    interruptibly([&] {
      if (!session.loan)
        reservation.emplace(pipelines, session.platform.isHost());
      runRanks([&](int rank) {
        memories[rank] = std::make_unique<RankMemory>(session, pipelines, rank);
      });
      open(session.pipeline);
    });
  } catch (...) {
    closeRanks();
    throw;
  }
}

Executor::~Executor() {
  // The other processes may not know of the error yet, and so would not join an orderly shutdown.
  if (exchange && std::uncaught_exceptions() > 0)
    session.platform.abort();
  closeRanks();
}

void Executor::runRanks(const std::function<void(int)> &job) {
  if (!exchange)
    team.run(job);
  else
    team.run([&](int) { job(exchange->rank()); });
}

void Executor::runRanksAndHelp(const std::function<void(int)> &job) {
  std::atomic<size_t> working = exchange ? 1 : memories.size();
  runRanks([&](int rank) {
    try {
      job(rank);
    } catch (...) {
      session.platform.finishWork(working, /*stays=*/false); // The others may be waiting for it.
      throw;
    }
    session.platform.finishWork(working, /*stays=*/true);
  });
}

/// For an exception handler.
void Executor::stopAll() {
  hasFailed = true;
  session.cancellation->request();
  if (exchange)
    Processes::current()->fail(std::current_exception());
  session.platform.abort();
}

void Executor::closeRanks() noexcept {
  std::atomic<bool> isStuck = false;
  runRanks([&](int rank) {
    if (memories[rank] && !memories[rank]->device().disconnect())
      isStuck = true;
  });
  if (isStuck) // Leaves the memory to the end of the process, so that the error gets reported.
    new (std::nothrow) std::pair(std::move(turns), std::move(memories));
  else
    runRanks([this](int rank) {
      for (auto &[pipeline, turn] : turns)
        turn.ranks[rank].reset();
      memories[rank].reset();
    });
  reservation.reset();
}

void Executor::together(const std::function<void()> &work) {
  try {
    work();
  } catch (const std::exception &) {
    if (exchange)
      stopAll();
    throw;
  }
}

void Executor::interruptibly(const std::function<void()> &work, bool keepsWeights) {
  if (exchange)
    stopIfInterrupted();
  session.cancellation->arm(keepsWeights);
  try {
    together(work);
  } catch (const Aborted &) { // NOLINT(bugprone-empty-catch): no error came first, so a signal did.
  }
  session.cancellation->disarm();
}

bool Executor::holdsWholeStep() const {
  // Only the host's own memory can be read without the ranks' help.
  return !isInFlux && (!hasFailed || (session.platform.isHost() && !exchange));
}

bool Executor::tryReading(const std::function<void()> &read) {
  if (std::scoped_lock lock(noting); !readFault.empty())
    return false;
  try {
    if (read)
      read();
    return true;
  } catch (const Error &error) {
    if (!current->session.survivesBadData)
      throw;
    std::scoped_lock lock(noting);
    readFault = error.what();
    return false;
  }
}

void Executor::reportFaults() {
  if (!current->session.survivesBadData)
    return;
  std::string unread = std::exchange(readFault, ""), badIndex;
  for (const std::unique_ptr<Rank> &rank : current->ranks)
    if (rank) {
      badIndex = badIndex.empty() ? rank->describeBadIndex() : badIndex;
      rank->clearFlags();
    }
  if (firstOfAll(unread + badIndex).empty())
    return;
  if (unread = firstOfAll(unread); !unread.empty())
    throw SharedError(unread);
  throw BadIndex(firstOfAll(badIndex));
}

std::string Executor::findNonFiniteGradient() {
  std::vector<std::string> names(current->ranks.size());
  together([&] {
    runRanks([&](int rank) { names[rank] = current->ranks[rank]->findNonFiniteGradient(); });
  });
  std::erase(names, "");
  return firstOfAll(names.empty() ? "" : names.front());
}

/// The ranks of a collective must cut it alike. So if one process cannot read its data, all take
/// every row for live. Each asks for its micro-batches in order.
static std::function<Extents(MicroBatch)> agreeingOnExtents(const Feed &feed,
                                                            const gpipe_pipeline &pipeline) {
  return [&feed, all = std::vector<Extents>(pipeline.micro_batches)](MicroBatch asked) mutable {
    size_t own = asked.number % all.size();
    try {
      if (own == 0)
        failTogether([&] {
          for (int next = asked.number; Extents &extents : all)
            extents = feed.extentsOf({asked.batch, next++});
        });
    } catch (const SharedError &) {
      std::ranges::fill(all, Extents());
    }
    return all[own];
  };
}

Feed Executor::guarded(const Feed &feed) {
  Feed safe = exchange ? exchange->withholdingOutputs(feed) : feed;
  if (!exchange && replicasOf(session.pipeline) > 1)
    safe.write = [this, &feed](int output, MicroBatch microBatch, const std::byte *tensor) {
      std::scoped_lock lock(writing);
      feed.write(output, microBatch, tensor);
    };
  if (!current->session.survivesBadData)
    return safe;
  // Both ends of a transfer must agree on the extents, whatever else has failed. The error comes
  // again when the inputs are read.
  safe.extentsOf = [&feed](MicroBatch microBatch) {
    try {
      return feed.extentsOf(microBatch);
    } catch (const Error &) {
      return Extents();
    }
  };
  if (exchange && splitsOps(session.pipeline))
    safe.extentsOf = agreeingOnExtents(feed, current->session.pipeline);
  safe.read = [this, &feed](int input, MicroBatch microBatch, std::byte *tensor) {
    auto read = [&] { feed.read(input, microBatch, tensor); };
    if (!tryReading(std::cref(read)))
      std::fill_n(tensor, typeOf(current->session.pipeline.inputs.items[input].tensor).byteCount(),
                  std::byte{0});
  };
  return safe;
}

bool Executor::step(int64_t batch, const Feed &data, bool keepsWeights, bool accumulates) {
  switchTo(session.pipeline);
  bool adds = std::exchange(gradientState, GradientState::None) == GradientState::Pending;
  Time start = Time::clock::now();
  Tallies tallies(session.pipeline, data);
  bool findsTallies = hasTallies(session.pipeline);
  Feed feed = findsTallies ? tallies.supplying() : data, forRanks = guarded(feed);
  bool updates = true;
  int signal = 0;
  interruptibly(
      [&] {
        if (findsTallies)
          findTallies(batch, tallies.finding(), adds);
        runRanksAndHelp([&](int rank) { current->ranks[rank]->startStep(batch, forRanks, adds); });
        tryReading(feed.checkReads);
        if (session.pausesBeforeUpdate()) {
          updates = inspectGradients(feed);
          isInFlux = updates && !accumulates;
          runRanksAndHelp([&](int rank) { current->ranks[rank]->finishStep(isInFlux); });
        }
        if (exchange)
          signal = exchange->deliver(exchange->takeReport(batch), feed);
      },
      keepsWeights);
  isInFlux = false;
  if (signal != 0)
    agreeOnSignal(signal);
  noteStep(start);
  reportFaults();
  gradientState = accumulates ? GradientState::Pending : GradientState::Applied;
  return updates;
}

void Executor::runPass(bool isBackward, bool isNewTurn) {
  hasCopies &= !isNewTurn;
  switchTo(session.pipeline);
  runRanksAndHelp([&](int rank) { current->ranks[rank]->runPass(isBackward); });
  reportFaults();
}

bool Executor::inspectGradients(const Feed &feed) {
  std::vector<GradientSummary> summaries;
  for (const std::unique_ptr<Rank> &rank : current->ranks) {
    if (!rank)
      continue;
    SquaredNorms norms;
    if (session.measuresGradients)
      rank->addNormsTo(norms);
    summaries.push_back({rank->overflowed() || !readFault.empty(), {norms.begin(), norms.end()}});
  }
  if (exchange)
    summaries = exchange->share(summaries.empty() ? GradientSummary() : summaries.front());

  SquaredNorms norms;
  for (const GradientSummary &summary : summaries)
    for (const auto &[weight, squared] : summary.squaredNorms)
      norms[weight] += squared;
  double total = 0;
  for (auto [weight, squared] : norms)
    total += squared;
  if (session.measuresGradients)
    feed.noteNorm(std::sqrt(total));
  return std::ranges::none_of(summaries, &GradientSummary::overflowed);
}

void Executor::stream(const gpipe_pipeline &pipeline, int64_t batches, const Feed &feed,
                      const std::function<void(int64_t)> &finished) {
  switchTo(pipeline);
  auto noteBatch = [&, previous = Time::clock::now()](int64_t batch) mutable {
    previous = noteStep(previous);
    finished(batch);
  };
  if (hasTallies(pipeline))
    streamWithTallies(batches, feed, noteBatch);
  else if (exchange)
    streamProcesses(batches, feed, noteBatch);
  else
    streamThreads(batches, guarded(feed), noteBatch);
  tryReading(feed.checkReads);
  reportFaults();
}

void Executor::streamThreads(int64_t batches, const Feed &feed,
                             const std::function<void(int64_t)> &finished) {
  std::mutex mutex;
  std::vector<int64_t> progress(memories.size());
  // Cancelling would leave a GPU unreadable, and training may have steps to save. So beside it, a
  // signal only ends the stream after the batches that any rank has begun.
  bool finishesBatches = trains(session.pipeline);
  int64_t begun = 0;
  auto goesOn = [&](int64_t batch) {
    std::scoped_lock lock(mutex);
    if (finishesBatches && signalOfThisProcess() != 0)
      batches = begun;
    begun = std::max(begun, std::min(batch + 1, batches));
    return batch < batches;
  };
  auto streamRank = [&](int rank) {
    Rank &own = *current->ranks[rank];
    auto noteDelivered = [&](int64_t count) {
      std::scoped_lock lock(mutex);
      while (progress[rank] < count)
        if (int64_t batch = progress[rank]++; std::ranges::min(progress) > batch)
          finished(batch);
    };
    own.dropOutputs();
    int64_t batch = 0;
    while (goesOn(batch)) {
      own.streamStep(batch++, feed);
      noteDelivered(own.owesOutputs() ? batch - 1 : batch);
    }
    own.deliverOutputs();
    noteDelivered(batch);
  };
  if (!finishesBatches)
    return interruptibly([&] { runRanksAndHelp(streamRank); });
  runRanksAndHelp(streamRank);
  stopIfInterrupted();
}

// Outputs travel while the next batches are computed. Every process looks at a delivery the same
// number of batches later, so all stop for a signal at the same one.
void Executor::streamProcesses(int64_t batches, const Feed &feed,
                               const std::function<void(int64_t)> &finished) {
  size_t lead = 2 + session.pipeline.ranks.count / session.pipeline.micro_batches;
  Feed forRanks = guarded(feed);
  auto deliver = [&](std::shared_future<int> earlier, const ProcessExchange::BatchReport &report) {
    int signal = earlier.valid() ? earlier.get() : 0;
    together([&] {
      signal = std::max(signal, exchange->deliver(report, feed));
      finished(report.batch);
    });
    return signal;
  };
  std::deque<std::shared_future<int>> deliveries;
  int64_t batch = 0;
  int signal = 0;
  interruptibly([&] {
    for (; batch < batches && signal == 0; ++batch) {
      runRanks([&](int rank) { current->ranks[rank]->startStep(batch, forRanks); });
      deliveries.push_back(std::async(std::launch::async, deliver,
                                      batch > 0 ? deliveries.back() : std::shared_future<int>(),
                                      exchange->takeReport(batch)));
      if (deliveries.size() > lead) {
        signal = deliveries.front().get();
        deliveries.pop_front();
      }
    }
    if (batch > 0)
      signal = deliveries.back().get();
  });
  if (signal != 0)
    agreeOnSignal(signal);
  if (batch < batches)
    stopIfInterrupted();
}

Time Executor::noteStep(Time start) {
  Time end = Time::clock::now();
  if (std::optional<Profile> &profile = current->session.observers.profile)
    profile->addStep({start, end});
  return end;
}

void Executor::forEachRank(const std::function<void(int, RankMemory &)> &job) {
  together([&] { runRanks([&](int rank) { job(rank, *memories[rank]); }); });
}

void Executor::printMethods(std::ostream &os) const {
  for (const std::unique_ptr<Rank> &rank : turns.at(&session.pipeline).ranks)
    if (rank)
      rank->printMethods(os);
}

} // namespace gpipe::runtime
