#include "Schedule/Vocabulary.h"

#include "Schedule/Simulator.h"

#include <algorithm>
#include <ranges>

namespace gpipe {
namespace {

/// Gives each run a time at which all that it needs has been done, so the ranks cannot deadlock.
class Weaver {
public:
  Weaver(const Schedule &body, PipelineCosts costs)
      : body(body),
        chunks{static_cast<int>(body.orders.size()), static_cast<int>(body.placement.size())},
        last(microBatchesOf(body) - 1), firstStarts(last + 1), lastEnds(last + 1),
        backwardEnds(last + 1), timed(body.orders.size()) {
    for (auto &durations : costs.durations)
      for (double &duration : durations)
        duration += 1; // A cause is then strictly earlier.
    for (int chunk = 1; chunk < chunks.body; ++chunk) {
      costs.dependencies.push_back({chunk - 1, RunKind::Forward, chunk, RunKind::Forward, 0});
      costs.dependencies.push_back({chunk, RunKind::Backward, chunk - 1, RunKind::Backward, 0});
    }
    Simulation simulation = simulate(body, costs);
    for (int rank = 0; rank < chunks.parts; ++rank)
      for (size_t position = 0; position < body.orders[rank].size(); ++position)
        addBodyRun(rank, body.orders[rank][position], simulation.spans[rank][position]);
  }

  RankOrders weave() && {
    for (int microBatch = 0; microBatch <= last; ++microBatch)
      addVocabularyRuns(microBatch);
    RankOrders orders(timed.size());
    for (int rank = 0; rank < chunks.parts; ++rank) {
      std::ranges::stable_sort(timed[rank], {}, &Timed::first);
      for (const Timed &run : timed[rank])
        orders[rank].push_back(run.second);
      orders[rank].push_back({RunKind::Update, last, rank});
    }
    return orders;
  }

private:
  static constexpr int kLead = 2;
  /// At one time, the vocabulary's runs come first, in the order of the second number.
  using Timed = std::pair<std::pair<double, int>, FragmentRun>;

  void addBodyRun(int rank, FragmentRun run, std::pair<double, double> span) {
    auto add = [&](int microBatch) {
      timed[rank].push_back({{span.first, std::numeric_limits<int>::max()},
                             {run.kind, microBatch, chunks.ofBody(run.chunk)}});
    };
    if (run.kind == RunKind::Forward) {
      for (int early = run.microBatch == 0 ? 0 : run.microBatch + kLead;
           early <= std::min(run.microBatch + kLead, last); ++early)
        add(early);
      if (run.chunk == 0)
        firstStarts[run.microBatch] = span.first;
      if (run.chunk == chunks.body - 1)
        lastEnds[run.microBatch] = span.second;
    } else if (run.kind != RunKind::Update) {
      add(run.microBatch);
      if (run.kind == RunKind::Backward && run.chunk == 0)
        backwardEnds[run.microBatch] = span.second;
    }
  }

  void addVocabularyRuns(int microBatch) {
    auto at = [&](const std::vector<double> &times, int offset) {
      return times[std::clamp(microBatch + offset, 0, last)];
    };
    auto add = [&](int rank, RunKind kind, int chunk, double time, int turn) {
      timed[rank].push_back({{time, 2 * microBatch + turn}, {kind, microBatch, chunk}});
      if (kind == RunKind::Backward && body.splitsBackward)
        timed[rank].push_back(
            {{time, 2 * microBatch + turn}, {RunKind::WeightGradient, microBatch, chunk}});
    };
    // A head's backward run follows the next micro-batch's forward run.
    for (RunKind kind : {RunKind::Forward, RunKind::Backward})
      add(body.placement.back(), kind, chunks.loss(), at(lastEnds, 1 - kLead), 1);
    for (int part = 0; part < chunks.parts; ++part) {
      int rank = chunks.parts - 1 - part;
      add(rank, RunKind::Forward, chunks.lookup(part), at(firstStarts, -kLead - 1), 0);
      add(rank, RunKind::Forward, chunks.head(part), at(lastEnds, -kLead), 0);
      // The first part's needs the others', so it waits until the body needs it.
      add(rank, RunKind::Backward, chunks.head(part), at(lastEnds, part == 0 ? 0 : 1 - kLead), 1);
      add(rank, RunKind::Backward, chunks.lookup(part), at(backwardEnds, 1), 1);
    }
  }

  const Schedule &body;
  VocabularyChunks chunks;
  int last;
  /// By micro-batch, in the body's own schedule.
  std::vector<double> firstStarts, lastEnds, backwardEnds;
  std::vector<std::vector<Timed>> timed;
};

} // namespace

VocabularyChunks VocabularyChunks::of(const std::vector<int> &placement) {
  int parts = std::ranges::max(placement) + 1;
  return {parts, static_cast<int>(placement.size()) - 2 * parts - 1};
}

ScheduleForm withVocabulary(ScheduleForm body) {
  auto parts = std::views::iota(0, std::ranges::max(body.placement) + 1) | std::views::reverse;
  int last = body.placement.back();
  body.placement.insert(body.placement.begin(), parts.begin(), parts.end());
  body.placement.insert(body.placement.end(), parts.begin(), parts.end());
  body.placement.push_back(last);
  body.splitsVocabulary = true;
  return body;
}

ScheduleForm bodyOf(ScheduleForm form) {
  if (!form.splitsVocabulary)
    return form;
  VocabularyChunks chunks = VocabularyChunks::of(form.placement);
  return {{form.placement.begin() + chunks.ofBody(0), form.placement.begin() + chunks.head(0)},
          form.splitsBackward};
}

PipelineCosts bodyOf(const PipelineCosts &costs, VocabularyChunks chunks) {
  PipelineCosts body{.durations = {costs.durations.begin() + chunks.ofBody(0),
                                   costs.durations.begin() + chunks.head(0)},
                     .updates = costs.updates,
                     .residentBytes = costs.residentBytes,
                     .roomBytes = costs.roomBytes};
  auto renumber = [&](int &chunk) {
    return (chunk -= chunks.ofBody(0)) >= 0 && chunk < chunks.body;
  };
  for (PipelineCosts::Dependency dependency : costs.dependencies)
    if (dependency.toKind != RunKind::Update && renumber(dependency.fromChunk) &&
        renumber(dependency.to))
      body.dependencies.push_back(dependency);
  for (PipelineCosts::Holding holding : costs.holdings)
    if (renumber(holding.chunk))
      body.holdings.push_back(holding);
  return body;
}

Schedule bodyOf(const Schedule &schedule) {
  VocabularyChunks chunks = VocabularyChunks::of(schedule.placement);
  Schedule body{bodyOf(ScheduleForm{schedule.placement, false, true}).placement,
                schedule.splitsBackward};
  for (const std::vector<FragmentRun> &order : schedule.orders) {
    std::vector<FragmentRun> &own = body.orders.emplace_back();
    for (FragmentRun run : order)
      if (run.kind == RunKind::Update)
        own.push_back(run);
      else if (run.chunk >= chunks.ofBody(0) && run.chunk < chunks.head(0))
        own.push_back({run.kind, run.microBatch, run.chunk - chunks.ofBody(0)});
  }
  return body;
}

Schedule withVocabulary(Schedule body, const PipelineCosts &costs) {
  body.orders = Weaver(body, costs).weave();
  body.placement = withVocabulary(ScheduleForm{body.placement}).placement;
  return body;
}

} // namespace gpipe
