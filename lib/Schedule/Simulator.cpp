#include "Schedule/Simulator.h"

#include "formats/Error.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

namespace gpipe {
namespace {

constexpr int kPhases = kChunkKinds.size();

/// The phases that one micro-batch runs on one chunk.
struct Phases {
  uint8_t bits = 0;

  bool has(int phase) const { return (bits >> phase & 1) != 0; }
  /// The last one up to `phase`, or -1.
  int upTo(int phase) const {
    while (phase >= 0 && !has(phase))
      --phase;
    return phase;
  }
};

class Simulator {
public:
  Simulator(const Schedule &schedule, const PipelineCosts &costs)
      : schedule(schedule), costs(costs), ranks(std::ssize(schedule.orders)),
        chunks(std::ssize(schedule.placement)), microBatches(microBatchesOf(schedule)),
        phases(static_cast<size_t>(chunks) * microBatches), needs(chunks * kPhases + ranks),
        ends(needs.size() * microBatches, kPending), awaited(ranks), waiters(needs.size()) {
    for (const std::vector<FragmentRun> &order : schedule.orders)
      for (FragmentRun run : order)
        if (run.kind != RunKind::Update)
          phasesOf(run.chunk, run.microBatch).bits |= 1 << turnOf(run.kind);
    for (const PipelineCosts::Dependency &dependency : costs.dependencies)
      needs[fragmentOf(dependency.to, dependency.toKind)].push_back(dependency);
  }

  Simulation run() && {
    result.spans.resize(ranks);
    result.busyUs.resize(ranks);
    for (int rank = ranks - 1; rank >= 0; --rank) {
      result.spans[rank].reserve(schedule.orders[rank].size());
      runnable.push_back(rank);
    }
    while (!runnable.empty()) {
      int rank = runnable.back();
      runnable.pop_back();
      while (!isFinished(rank) && advance(rank)) {
      }
    }
    for (int rank = 0; rank < ranks; ++rank)
      if (!isFinished(rank))
        throw Error("the ranks wait for each other for ever:", describeCycle(rank));

    double busy = std::reduce(result.busyUs.begin(), result.busyUs.end());
    result.bubble = result.stepUs > 0 ? std::max(0.0, 1 - busy / ranks / result.stepUs) : 0;
    findPeaks();
    return std::move(result);
  }

private:
  static constexpr double kPending = -1;

  /// What a chunk's runs take when they start and release when they end, by phase.
  struct Turnover {
    std::array<int64_t, kPhases + 1> taken{}, released{};
  };

  Phases &phasesOf(int chunk, int microBatch) {
    return phases[static_cast<size_t>(chunk) * microBatches + microBatch];
  }
  size_t fragmentOf(int chunk, RunKind kind) const {
    return kind == RunKind::Update ? chunks * kPhases + chunk : chunk * kPhases + turnOf(kind);
  }
  double &endOf(FragmentRun run) {
    return ends[fragmentOf(run.chunk, run.kind) * microBatches + run.microBatch];
  }
  int rankOf(FragmentRun run) const {
    return run.kind == RunKind::Update ? run.chunk : schedule.placement[run.chunk];
  }
  bool isFinished(int rank) const {
    return result.spans[rank].size() == schedule.orders[rank].size();
  }
  FragmentRun nextOf(int rank) const { return schedule.orders[rank][result.spans[rank].size()]; }

  /// Delays `start` until `latency` after the run, or returns false if that has yet to happen.
  bool await(int rank, FragmentRun run, double latency, double &start) {
    if (run.kind != RunKind::Update) {
      int phase = phasesOf(run.chunk, run.microBatch).upTo(turnOf(run.kind));
      if (phase < 0)
        return true;
      run.kind = kChunkKinds[phase];
    }
    if (endOf(run) == kPending) {
      awaited[rank] = run;
      waiters[fragmentOf(run.chunk, run.kind)].push_back(rank);
      return false;
    }
    start = std::max(start, endOf(run) + latency);
    return true;
  }

  bool awaitInputs(int rank, FragmentRun run, double &start) {
    auto awaitNeeds = [&](RunKind kind) {
      return std::ranges::all_of(needs[fragmentOf(run.chunk, kind)], [&](const auto &need) {
        return await(rank, {need.fromKind, run.microBatch, need.fromChunk}, need.latency, start);
      });
    };
    if (run.kind == RunKind::Update)
      return awaitNeeds(run.kind);
    int previous = phasesOf(run.chunk, run.microBatch).upTo(turnOf(run.kind) - 1);
    if (previous >= 0 && !await(rank, {kChunkKinds[previous], run.microBatch, run.chunk}, 0, start))
      return false;
    for (int phase = previous + 1; phase <= turnOf(run.kind); ++phase)
      if (!awaitNeeds(kChunkKinds[phase]))
        return false;
    return true;
  }

  /// The run at a position, with its partner if it has one.
  std::span<const FragmentRun> runsAt(int rank, size_t position) const {
    std::span rest = std::span(schedule.orders[rank]).subspan(position);
    return rest.first(rest.size() > 1 && costs.arePair(rest[0], rest[1]) ? 2 : 1);
  }

  /// What `other` hides of the exchanges of `run`. It has a turn for each of its own.
  double hiddenOf(FragmentRun run, FragmentRun other) const {
    PipelineCosts::Exchanges own = costs.exchangesOf(run), theirs = costs.exchangesOf(other);
    return std::min(own.hideable * std::min(theirs.count, own.count) / own.count,
                    costs.duration(other.chunk, other.kind) - theirs.hideable);
  }

  double durationOf(int rank, std::span<const FragmentRun> runs) const {
    FragmentRun first = runs.front(), last = runs.back();
    if (first.kind == RunKind::Update)
      return costs.updates.empty() ? 0 : costs.updates[rank];
    double alone = costs.duration(first.chunk, first.kind);
    return runs.size() == 1 ? alone
                            : alone + costs.duration(last.chunk, last.kind) -
                                  hiddenOf(first, last) - hiddenOf(last, first);
  }

  bool advance(int rank) {
    std::span<const FragmentRun> runs = runsAt(rank, result.spans[rank].size());
    double start = result.spans[rank].empty() ? 0 : result.spans[rank].back().second;
    if (!std::ranges::all_of(runs, [&](FragmentRun run) { return awaitInputs(rank, run, start); }))
      return false;
    double duration = durationOf(rank, runs);
    result.busyUs[rank] += duration;
    result.stepUs = std::max(result.stepUs, start + duration);
    for (FragmentRun run : runs) {
      endOf(run) = start + duration;
      result.spans[rank].emplace_back(start, start + duration);
      std::erase_if(waiters[fragmentOf(run.chunk, run.kind)], [&](int waiter) {
        if (endOf(awaited[waiter]) == kPending)
          return false;
        runnable.push_back(waiter);
        return true;
      });
    }
    return true;
  }

  std::string describeCycle(int rank) const {
    std::vector<bool> seen(ranks);
    for (; !seen[rank]; rank = rankOf(awaited[rank]))
      seen[rank] = true;
    std::string text;
    int first = rank;
    do {
      text += concat("\n  rank ", rank, " is at ", formatRun(nextOf(rank), schedule.splitsBackward),
                     ", which needs ", formatRun(awaited[rank], schedule.splitsBackward),
                     " from rank ", rankOf(awaited[rank]));
      rank = rankOf(awaited[rank]);
    } while (rank != first);
    return text;
  }

  static Turnover findTurnover(std::span<const PipelineCosts::Holding> holdings, Phases present) {
    Turnover turnover;
    for (const PipelineCosts::Holding &holding : holdings) {
      int from = turnOf(holding.from), to = turnOf(holding.to);
      if (from == kPhases || (from == to && !present.has(from)) ||
          (holding.needsRecomputation && !present.has(turnOf(RunKind::Recompute))))
        continue;
      if (from = present.upTo(from); from < 0)
        continue;
      turnover.taken[from] += holding.bytes;
      turnover.released[to == kPhases ? to : std::max(from, present.upTo(to))] += holding.bytes;
    }
    return turnover;
  }

  void findPeaks() {
    std::vector<std::vector<PipelineCosts::Holding>> holdings(chunks);
    std::vector<int64_t> updateBytes(ranks);
    for (const PipelineCosts::Holding &holding : costs.holdings) {
      holdings[holding.chunk].push_back(holding);
      if (holding.from == RunKind::Update)
        updateBytes[schedule.placement[holding.chunk]] += holding.bytes;
    }
    // A chunk's micro-batches differ only in the runs that they leave out.
    std::vector<std::array<std::optional<Turnover>, 1 << kPhases>> turnovers(chunks);
    for (int rank = 0; rank < ranks; ++rank) {
      int64_t held = costs.residentBytes.empty() ? 0 : costs.residentBytes[rank], peak = held;
      int64_t released = 0;
      for (FragmentRun previous{}; FragmentRun run : schedule.orders[rank]) {
        if (!costs.arePair(std::exchange(previous, run), run))
          held -= std::exchange(released, 0);
        if (run.kind == RunKind::Update) {
          peak = std::max(peak, held + updateBytes[rank]);
          continue;
        }
        Phases present = phasesOf(run.chunk, run.microBatch);
        std::optional<Turnover> &turnover = turnovers[run.chunk][present.bits];
        if (!turnover)
          turnover = findTurnover(holdings[run.chunk], present);
        held += turnover->taken[turnOf(run.kind)];
        peak = std::max(peak, held);
        released += turnover->released[turnOf(run.kind)];
      }
      result.peakBytes.push_back(peak);
    }
  }

  const Schedule &schedule;
  const PipelineCosts &costs;
  int ranks, chunks, microBatches;
  std::vector<Phases> phases;
  /// By fragment, which is a phase of a chunk or a rank's update.
  std::vector<std::vector<PipelineCosts::Dependency>> needs;
  /// By fragment and micro-batch.
  std::vector<double> ends;
  /// The run that each stopped rank waits for, and by fragment the ranks that wait for it.
  std::vector<FragmentRun> awaited;
  std::vector<std::vector<int>> waiters;
  std::vector<int> runnable;
  Simulation result;
};

} // namespace

Simulation simulate(const Schedule &schedule, const PipelineCosts &costs) {
  return Simulator(schedule, costs).run();
}

} // namespace gpipe
