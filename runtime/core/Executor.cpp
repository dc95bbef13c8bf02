#include "core/Executor.h"

#include "core/Parking.h"
#include "core/Residents.h"
#include "formats/Mapping.h"
#include "formats/Pages.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>

namespace gpipe::runtime {

Executor::Executor(Session &session)
    : session(session),
      exchange(Processes::current() ? std::make_unique<ProcessExchange>(session) : nullptr),
      ranks(worldSize(session.pipeline)),
      team(exchange ? 1 : worldSize(session.pipeline), [this] { stopAll(); }) {
  try {
    interruptibly([this] { openRanks(); });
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
  else if (exchange->rank() < std::ssize(ranks))
    team.run([&](int) { job(exchange->rank()); });
}

void Executor::runRanksAndHelp(const std::function<void(int)> &job) {
  std::atomic<size_t> working = exchange ? 1 : ranks.size();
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
  session.cancellation.request();
  if (exchange)
    Processes::current()->fail(std::current_exception());
  session.platform.abort();
}

void Executor::openRanks() {
  reservation.emplace(session.pipeline, session.platform.isHost());
  runRanks([&](int rank) { ranks[rank] = std::make_unique<Rank>(session, rank); });
  if (session.platform.isHost())
    return;
  // In turn: a rank that is still allocating could not serve a peer's transfer, and a first
  // launch that waits for the whole device could spoil a recording on it.
  runRanks([&](int rank) { ranks[rank]->rehearse(); });
  runRanks([&](int rank) { ranks[rank]->recordRuns(); });
}

void Executor::closeRanks() noexcept {
  std::atomic<bool> isStuck = false;
  runRanks([&](int rank) {
    if (ranks[rank] && !ranks[rank]->disconnect())
      isStuck = true;
  });
  if (isStuck) // Leaves the memory to the end of the process, so that the error gets reported.
    new (std::nothrow) std::vector(std::move(ranks));
  else
    runRanks([this](int rank) { ranks[rank].reset(); });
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
  session.cancellation.arm(keepsWeights);
  try {
    together(work);
  } catch (const Aborted &) { // NOLINT(bugprone-empty-catch): no error came first, so a signal did.
  }
  session.cancellation.disarm();
}

/// A run may take up momentum from the checkpoint of one without.
static bool lacksMomentum(const ArrayFile &file, const gpipe_resident &resident) {
  return resident.role == GPIPE_OPTIMIZER_STATE && !file.contains(resident.tensor.name) &&
         std::string_view(resident.tensor.name).starts_with(concat(names::kMomentumBuffer, "/"));
}

size_t Executor::slabBytes() const {
  // Only the host's own memory is planned, and each copy to another device takes a round trip.
  return session.platform.isHost() ? kSlabBytes : SIZE_MAX;
}

void Executor::whileClosed(const ArrayFile &weights, const std::function<void()> &body) {
  std::vector<std::optional<Scratch>> states(ranks.size());
  failTogether([&] {
    for (size_t rank = 0; rank < ranks.size(); ++rank)
      if (ranks[rank])
        states[rank].emplace(parkedBytes(*ranks[rank]));
  });
  together([&] { runRanks([&](int rank) { park(*ranks[rank], *states[rank]); }); });
  isInFlux = true;
  closeRanks();
  session.isReopened = true;
  std::exception_ptr failure;
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  // No signal stops this, since there may be steps to save. Nor do frozen weights that have
  // changed.
  together([&] {
    openRanks();
    runRanks([&](int rank) {
      Bytes state = states[rank]->contents();
      try {
        unpark(*ranks[rank], state, weights, slabBytes());
      } catch (const FileChanged &) {
        checkUnchanged(state);
        tryReading([] { throw; });
      }
    });
  });
  isInFlux = false;
  reportFaults();
  if (failure)
    std::rethrow_exception(failure);
}

bool Executor::holdsWholeStep() const {
  // Only the host's own memory can be read without the ranks' help.
  return !isInFlux && (!hasFailed || (session.platform.isHost() && !exchange));
}

void Executor::load(const ArrayFile &weights, const ArrayFile *optimizerState,
                    const std::set<std::string> &storedLater) {
  auto fileFor = [&](const gpipe_resident &resident) {
    const ArrayFile *file = resident.role == GPIPE_OPTIMIZER_STATE ? optimizerState : &weights;
    bool isRead = resident.role != GPIPE_CONSTANT && file && !lacksMomentum(*file, resident) &&
                  !storedLater.contains(resident.tensor.name);
    return isRead ? file : nullptr;
  };
  for (const gpipe_rank &stage : items(session.pipeline.ranks))
    for (const gpipe_resident &resident : items(stage.residents))
      if (const ArrayFile *file = fileFor(resident))
        checkShape(*file, resident);

  auto loadRank = [&](int number) {
    Rank &rank = *ranks[number];
    for (const gpipe_resident &resident : items(rank.tables.residents)) {
      if (resident.role == GPIPE_CONSTANT)
        rank.store(
            resident, 0,
            std::as_bytes(std::span(resident.contents, typeOf(resident.tensor).byteCount())));
      else if (const ArrayFile *file = fileFor(resident))
        rank.load(resident, *file, slabBytes());
      else
        rank.clear(resident);
    }
  };
  interruptibly([&] { runRanks(loadRank); });
}

void Executor::store(const ArrayFile &weights) {
  auto storeRank = [&](int number) {
    for (const gpipe_resident &resident : items(ranks[number]->tables.residents))
      if (isWeight(resident) && weights.contains(resident.tensor.name))
        ranks[number]->load(resident, weights, slabBytes());
  };
  interruptibly([&] { runRanks(storeRank); });
}

bool Executor::tryReading(const std::function<void()> &read) {
  if (std::scoped_lock lock(noting); !readFault.empty())
    return false;
  try {
    if (read)
      read();
    return true;
  } catch (const Error &error) {
    if (!session.survivesBadData)
      throw;
    std::scoped_lock lock(noting);
    readFault = error.what();
    return false;
  }
}

void Executor::reportFaults() {
  if (!session.survivesBadData)
    return;
  std::string unread = std::exchange(readFault, ""), badIndex;
  for (const std::unique_ptr<Rank> &rank : ranks)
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
  std::vector<std::string> names(ranks.size());
  together(
      [&] { runRanks([&](int rank) { names[rank] = ranks[rank]->findNonFiniteGradient(); }); });
  std::erase(names, "");
  return firstOfAll(names.empty() ? "" : names.front());
}

Feed Executor::guarded(const Feed &feed) {
  Feed safe = exchange ? exchange->withholdingOutputs(feed) : feed;
  if (!exchange && replicasOf(session.pipeline) > 1)
    safe.write = [this, &feed](int output, MicroBatch microBatch, const std::byte *tensor) {
      std::scoped_lock lock(writing);
      feed.write(output, microBatch, tensor);
    };
  if (session.survivesBadData)
    safe.read = [this, &feed](int input, MicroBatch microBatch, std::byte *tensor) {
      auto read = [&] { feed.read(input, microBatch, tensor); };
      if (!tryReading(std::cref(read)))
        std::fill_n(tensor, typeOf(session.pipeline.inputs.items[input].tensor).byteCount(),
                    std::byte{0});
    };
  return safe;
}

bool Executor::step(int64_t batch, const Feed &feed, bool keepsWeights) {
  Time start = Time::clock::now();
  Feed forRanks = guarded(feed);
  bool updates = true;
  int signal = 0;
  interruptibly(
      [&] {
        runRanksAndHelp([&](int rank) { ranks[rank]->startStep(batch, forRanks); });
        tryReading(feed.checkReads);
        if (session.pausesBeforeUpdate()) {
          updates = inspectGradients(feed);
          isInFlux = updates;
          runRanksAndHelp([&](int rank) { ranks[rank]->finishStep(updates); });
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
  return updates;
}

bool Executor::inspectGradients(const Feed &feed) {
  std::vector<GradientSummary> summaries;
  for (const std::unique_ptr<Rank> &rank : ranks) {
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

void Executor::stream(int64_t batches, const Feed &feed,
                      const std::function<void(int64_t)> &finished) {
  auto noteBatch = [&, previous = Time::clock::now()](int64_t batch) mutable {
    previous = noteStep(previous);
    finished(batch);
  };
  if (exchange)
    streamProcesses(batches, feed, noteBatch);
  else
    streamThreads(batches, guarded(feed), noteBatch);
  tryReading(feed.checkReads);
  reportFaults();
}

void Executor::streamThreads(int64_t batches, const Feed &feed,
                             const std::function<void(int64_t)> &finished) {
  std::mutex mutex;
  std::vector<int64_t> progress(ranks.size());
  auto streamRank = [&](int rank) {
    for (int64_t batch = 0; batch < batches; ++batch) {
      ranks[rank]->startStep(batch, feed);
      std::scoped_lock lock(mutex);
      progress[rank] = batch + 1;
      if (std::ranges::min(progress) > batch)
        finished(batch);
    }
  };
  interruptibly([&] { runRanksAndHelp(streamRank); });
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
      runRanks([&](int rank) { ranks[rank]->startStep(batch, forRanks); });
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
  if (session.observers.profile)
    session.observers.profile->addStep({start, end});
  return end;
}

std::vector<LazyArray> Executor::residents(gpipe_role role) {
  std::vector<LazyArray> arrays;
  std::set<std::string> seen; // Ranks that share a weight hold equal copies.
  for (int stage = 0; stage < session.pipeline.ranks.count; ++stage) {
    auto held = items(session.pipeline.ranks.items[stage].residents);
    for (int index = 0; index < std::ssize(held); ++index)
      if (held[index].role == role && seen.insert(held[index].tensor.name).second)
        arrays.push_back({held[index].tensor.name, typeInFiles(held[index]),
                          [this, stage, index] { return fetchWhole(stage, index); }});
  }
  return arrays;
}

Bytes Executor::fetchWhole(int stage, int resident) {
  const gpipe_pipeline &pipeline = session.pipeline;
  const gpipe_resident &held = pipeline.ranks.items[stage].residents.items[resident];
  if (!holdsShard(held))
    return inFileOrder(held, fetch(rankAt(pipeline, {stage, 0}), resident));
  return inFileOrder(held, Bytes::make(typeOf(held.tensor).byteCount(), [&](std::byte *next) {
                       for (int replica = 0; replica < replicasOf(pipeline); ++replica) {
                         Bytes shard = fetch(rankAt(pipeline, {stage, replica}), resident);
                         next = std::ranges::copy(shard.span, next).out;
                       }
                     }));
}

Bytes Executor::fetch(int holder, int resident) {
  if (!exchange)
    return fetchOwn(holder, resident);
  return exchange->fetch(holder, resident, std::bind_front(&Executor::fetchOwn, this, holder));
}

Bytes Executor::fetchOwn(int holder, int resident) {
  Bytes contents;
  runRanks([&](int rank) {
    if (rank == holder)
      contents = ranks[rank]->fetch(ranks[rank]->tables.residents.items[resident]);
  });
  return contents;
}

void Executor::onLeader(const std::function<void()> &body) {
  if (!exchange)
    return body();
  together([&] {
    exchange->onLeader(body, std::bind_front(&Executor::fetchOwn, this, exchange->rank()));
  });
}

void Executor::printMethods(std::ostream &os) const {
  for (const std::unique_ptr<Rank> &rank : ranks)
    if (rank)
      rank->printMethods(os);
}

} // namespace gpipe::runtime
