#include "Plan/StageCosts.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SmallSet.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

namespace gpipe {
namespace {

using Role = KernelGraph::Buffer::Role;

/// A run's place in `kChunkKinds`.
int turnOf(RunKind kind) {
  return static_cast<int>(std::ranges::find(kChunkKinds, kind) - kChunkKinds.begin());
}

/// A split backward pass puts off the library calls for weights' gradients, and all that follows
/// from them. Small kernels stay, since waiting would keep their large inputs alive.
std::vector<RunKind> findRuns(const KernelGraph &graph, const Assignment &assignment) {
  std::vector<RunKind> runs;
  runs.reserve(graph.kernels.size());
  for (const KernelGraph::Kernel &kernel : graph.kernels)
    runs.push_back(kernel.kind);
  if (!assignment.form.splitsBackward)
    return runs;

  std::vector<bool> canWait(runs.size());
  for (size_t number = runs.size(); number-- > 0;) {
    const KernelGraph::Kernel &kernel = graph.kernels[number];
    auto waitsToo = [&](int reader) {
      return runs[reader] == RunKind::Update ||
             (canWait[reader] &&
              assignment.chunkOf[graph.kernels[reader].unit] == assignment.chunkOf[kernel.unit]);
    };
    canWait[number] = kernel.isWeightGradient && kernel.unit >= 0 &&
                      std::ranges::all_of(kernel.results, [&](int result) {
                        return std::ranges::all_of(graph.buffers[result].readers, waitsToo);
                      });
  }
  auto comesLate = [&](int input) {
    int producer = graph.buffers[input].producer;
    return producer >= 0 && runs[producer] == RunKind::WeightGradient;
  };
  for (size_t number = 0; number < runs.size(); ++number)
    if (const KernelGraph::Kernel &kernel = graph.kernels[number];
        canWait[number] && (kernel.isLibraryCall || std::ranges::any_of(kernel.inputs, comesLate)))
      runs[number] = RunKind::WeightGradient;
  return runs;
}

class StageWalker {
public:
  StageWalker(const KernelGraph &graph, const Ranks &ranks, const Assignment &assignment)
      : graph(graph), ranks(ranks), assignment(assignment), first(graph.buffers.size(), -1),
        again(graph.buffers.size(), -1), holders(graph.buffers.size()), workspaces(ranks.size()) {
    const std::vector<int> &placement = assignment.form.placement;
    for (int chunk = 0; chunk < std::ssize(placement); ++chunk)
      for (RunKind kind : kChunkKinds)
        stages.push_back({chunk, kind, placement[chunk]});
    for (int rank = 0; rank < ranks.size(); ++rank)
      stages.push_back({rank, RunKind::Update, rank});
    copies.reserve(2 * graph.buffers.size());
    costs.runOf = findRuns(graph, assignment);
    costs.runsAgain.resize(graph.kernels.size());
    costs.ranks.resize(ranks.size());
    costs.pipeline.durations.resize(placement.size());
    costs.pipeline.updates.resize(ranks.size());
    costs.pipeline.residentBytes.resize(ranks.size());
  }

  StageCosts walk() && {
    for (int number = 0; number < std::ssize(graph.kernels); ++number)
      if (int unit = graph.kernels[number].unit; unit >= 0)
        runOwn(number, stageOf(assignment.chunkOf[unit], costs.runOf[number]));
    for (int number = 0; number < std::ssize(graph.kernels); ++number)
      if (graph.kernels[number].kind == RunKind::Update && graph.kernels[number].results.empty())
        runUpdate(number);
    for (int rank = 0; rank < ranks.size(); ++rank)
      costs.pipeline.residentBytes[rank] += workspaces[rank];
    addDependencies();
    addHoldings();
    addCollectives();
    return std::move(costs);
  }

private:
  struct Stage {
    int chunk;
    RunKind kind;
    int rank;
    /// How many kernels it has so far.
    int length = 0;
    /// Those of its accumulators, in the order in which they become complete.
    llvm::SmallVector<int, 0> sums;
  };

  /// A buffer as one stage writes it.
  struct Copy {
    int buffer, stage, written, lastRead;
    /// Stages other than its own.
    llvm::SmallVector<int, 2> readers;
  };

  static int stageOf(int chunk, RunKind kind) {
    return chunk * static_cast<int>(kChunkKinds.size()) + turnOf(kind);
  }
  static uint64_t keyOf(int buffer, int place) { return uint64_t(buffer) << 32U | unsigned(place); }

  bool isDroppedFor(int buffer, const Stage &stage) const {
    return !assignment.dropped.empty() && assignment.dropped[buffer] &&
           stage.kind != RunKind::Forward && stage.kind != RunKind::Update &&
           assignment.chunkOf[graph.unitOf(buffer)] == stage.chunk;
  }

  void runOwn(int number, int stage) {
    recomputeFor(number, stage);
    run(number, stage, [&](int buffer, int copy) { first[buffer] = copy; });
  }

  void recomputeFor(int reader, int stage) {
    llvm::SmallVector<int> missing, pending{reader};
    while (!pending.empty()) {
      const KernelGraph::Kernel &kernel = graph.kernels[pending.back()];
      pending.pop_back();
      for (int input : kernel.inputs)
        if (int producer = graph.buffers[input].producer;
            isDroppedFor(input, stages[stage]) && !costs.runsAgain[producer]) {
          costs.runsAgain[producer] = true;
          missing.push_back(producer);
          pending.push_back(producer);
        }
    }
    std::ranges::sort(missing);
    int host =
        stageOf(stages[stage].chunk,
                assignment.recompute == Recompute::Auto ? RunKind::Backward : RunKind::Recompute);
    int rank = stages[host].rank;
    for (int number : missing) {
      run(number, host, [&](int buffer, int copy) { again[buffer] = copy; });
      costs.ranks[rank].recomputeUs += graph.kernels[number].time[ranks.kinds[rank]];
    }
  }

  /// Every rank that reads a weight updates it, or else the first.
  void runUpdate(int number) {
    llvm::SmallSet<int, 2> updaters;
    int64_t usedBytes = 0;
    for (int input : graph.kernels[number].inputs) {
      const KernelGraph::Buffer &buffer = graph.buffers[input];
      bool isUsed = false;
      if (buffer.role == Role::Resident)
        for (int reader : buffer.readers)
          if (int unit = graph.kernels[reader].unit; unit >= 0) {
            updaters.insert(assignment.form.placement[assignment.chunkOf[unit]]);
            isUsed = true;
          }
      usedBytes += isUsed ? buffer.sentBytes : 0;
    }
    if (updaters.empty())
      updaters.insert(0);
    for (int rank : updaters) {
      costs.ranks[rank].updatedBytes += usedBytes;
      run(number, static_cast<int>(stages.size()) - ranks.size() + rank, [](int, int) {});
    }
  }

  void run(int number, int stage, const std::function<void(int, int)> &noteResult) {
    const KernelGraph::Kernel &kernel = graph.kernels[number];
    size_t start = sources.size();
    for (int input : kernel.inputs)
      if (int copy = provide(input, stage); copy >= 0)
        sources.push_back(copy);
    auto &[chunk, kind, rank, length, sums] = stages[stage];
    for (int source : std::span(sources).subspan(start))
      if (Copy &copy = copies[source]; copy.stage == stage)
        copy.lastRead = length;
      else if (std::ranges::find(copy.readers, stage) == copy.readers.end())
        copy.readers.push_back(stage);
    sources.resize(start);
    for (int result : kernel.results) {
      noteResult(result, static_cast<int>(copies.size()));
      copies.push_back({result, stage, length, length});
    }
    ++length;

    double time = kernel.time[ranks.kinds[rank]];
    workspaces[rank] = std::max(workspaces[rank], kernel.workspaceBytes);
    if (kind == RunKind::Update) {
      costs.pipeline.updates[rank] += time;
      return;
    }
    costs.pipeline.durations[chunk][static_cast<size_t>(kind)] += time;
    costs.ranks[rank].forwardUs += kind == RunKind::Forward ? time : 0;
    costs.ranks[rank].sharedUs += kernel.isShared ? time : 0;
  }

  /// The copy of a buffer that a stage reads, which is made now if it is the stage's own. Returns
  /// -1 for a resident.
  int provide(int number, int stage) {
    if (graph.unitOf(number) >= 0)
      return isDroppedFor(number, stages[stage]) ? again[number] : first[number];
    const KernelGraph::Buffer &buffer = graph.buffers[number];
    bool isResident = buffer.role == Role::Resident;
    if (auto &known = holders[number];
        std::ranges::find(known, stages[stage].rank) == known.end()) {
      known.push_back(stages[stage].rank);
      costs.pipeline.residentBytes[known.back()] += isResident ? buffer.bytes : buffer.stagedBytes;
    }
    if (isResident)
      return -1;
    if (!local.contains(keyOf(number, stage))) {
      auto note = [&](int result, int copy) { local[keyOf(result, stage)] = copy; };
      if (buffer.producer >= 0) {
        run(buffer.producer, stage, note);
      } else {
        note(number, static_cast<int>(copies.size()));
        copies.push_back({number, stage, stages[stage].length, stages[stage].length});
      }
    }
    return local.at(keyOf(number, stage));
  }

  /// A stage sends each rank one transfer a micro-batch, and one with the step's sums.
  void addDependencies() {
    struct Transfer {
      double bytes = 0;
      std::set<int> readers;
    };
    std::map<std::tuple<int, int, bool>, Transfer> transfers;
    for (const Copy &copy : copies) {
      const KernelGraph::Buffer &buffer = graph.buffers[copy.buffer];
      llvm::SmallVector<int> served;
      for (int reader : copy.readers) {
        int rank = stages[reader].rank;
        if (rank == stages[copy.stage].rank &&
            (stages[reader].chunk == stages[copy.stage].chunk || buffer.role == Role::Sum))
          continue;
        Transfer &transfer = transfers[{copy.stage, rank, buffer.role == Role::Sum}];
        transfer.readers.insert(reader);
        if (std::ranges::find(served, rank) == served.end())
          transfer.bytes += static_cast<double>(buffer.sentBytes);
        served.push_back(rank);
      }
    }
    std::set<std::pair<int, int>> links;
    for (const auto &[key, transfer] : transfers) {
      const Stage &source = stages[std::get<0>(key)];
      int target = std::get<1>(key);
      double latency = 0;
      if (target != source.rank) {
        links.insert({source.rank, target});
        latency = ranks.link(source.rank, target).transferUs(transfer.bytes);
      }
      for (int reader : transfer.readers)
        costs.pipeline.dependencies.push_back(
            {source.chunk, source.kind, stages[reader].chunk, stages[reader].kind, latency});
    }
    costs.links.assign(links.begin(), links.end());
  }

  void addHoldings() {
    // For each stage, the change in its scratch at each kernel.
    std::vector<std::vector<int64_t>> changes;
    changes.reserve(stages.size());
    // By chunk. In the micro-batch that keeps them, they lie where their recomputed values would.
    std::map<int, int64_t> originals;
    for (const Stage &stage : stages)
      changes.emplace_back(stage.length + 2);
    for (const Copy &copy : copies) {
      const KernelGraph::Buffer &buffer = graph.buffers[copy.buffer];
      if (buffer.role == Role::Sum) {
        holdSum(copy);
      } else if (!copy.readers.empty()) {
        holdShared(copy);
      } else if (isRestored(copy)) {
        originals[stages[copy.stage].chunk] += buffer.bytes;
      } else {
        changes[copy.stage][copy.written] += buffer.bytes;
        changes[copy.stage][copy.lastRead + 1] -= buffer.bytes;
      }
    }
    for (size_t number = 0; number < stages.size(); ++number) {
      int64_t live = 0, most = 0;
      for (int64_t change : changes[number])
        most = std::max(most, live += change);
      if (const Stage &stage = stages[number]; stage.kind != RunKind::Update && most > 0)
        held[{stage.chunk, turnOf(stage.kind), turnOf(stage.kind)}] += most;
    }
    for (auto [chunk, bytes] : originals)
      costs.pipeline.holdings.push_back({chunk, RunKind::Forward, RunKind::Forward, bytes, true});
    for (const auto &[span, bytes] : held) {
      auto [chunk, from, to] = span;
      costs.pipeline.holdings.push_back({chunk, kChunkKinds[from], kChunkKinds[to], bytes});
    }
  }

  int countBuckets(const Stage &stage) const {
    int64_t total = 0, open = 0;
    for (int sum : stage.sums)
      total += graph.buffers[sum].sentBytes;
    int closed = 0;
    for (int sum : stage.sums) {
      open += graph.buffers[sum].bytes;
      if (open >= fullBucketBytes(total)) {
        ++closed;
        open = 0;
      }
    }
    return closed + (open > 0 ? 1 : 0);
  }

  void addCollectives() {
    if (ranks.replicas.count == 1)
      return;
    for (const Stage &stage : stages)
      costs.ranks[stage.rank].buckets += countBuckets(stage);
    // They start once a rank has nothing more to send, so that they never hold the pipeline up.
    std::vector<double> backwardUs(ranks.size());
    for (const Stage &stage : stages)
      if (stage.kind == RunKind::WeightGradient ||
          (stage.kind == RunKind::Backward && stage.chunk == 0))
        backwardUs[stage.rank] += costs.pipeline.duration(stage.chunk, stage.kind);
    for (int rank = 0; rank < ranks.size(); ++rank) {
      StageCosts::Rank &own = costs.ranks[rank];
      own.collectiveUs = exposedCollectiveUs(ranks, rank, own.sumBytes, own.buckets,
                                             own.updatedBytes, backwardUs[rank]);
      if (ranks.replicas.reduceInBf16 && graph.trains) // The buckets' rounded copies.
        costs.pipeline.residentBytes[rank] += own.sumBytes / 2;
      costs.pipeline.updates[rank] += own.collectiveUs;
    }
  }

  /// Whether this is the forward pass's copy of a value that the last micro-batch keeps.
  bool isRestored(const Copy &copy) const {
    return assignment.recompute == Recompute::ExceptLast &&
           stages[copy.stage].kind == RunKind::Forward && again[copy.buffer] >= 0 &&
           !copies[again[copy.buffer]].readers.empty();
  }

  void holdSum(const Copy &copy) {
    int64_t bytes = graph.buffers[copy.buffer].bytes;
    int home = stages[copy.stage].rank;
    costs.ranks[home].sumBytes += bytes;
    stages[copy.stage].sums.push_back(copy.buffer);
    costs.pipeline.residentBytes[home] += bytes;
    for (int reader : copy.readers)
      if (stages[reader].rank != home)
        costs.pipeline.residentBytes[stages[reader].rank] += bytes;
  }

  /// On each rank, the first chunk that has the value holds it until the rank's last use.
  void holdShared(const Copy &copy) {
    llvm::SmallMapVector<int, std::tuple<int, int, int>, 2> spans;
    auto touch = [&](const Stage &stage) {
      if (stage.kind == RunKind::Update)
        return;
      int turn = turnOf(stage.kind);
      auto &[chunk, from, to] =
          spans.try_emplace(stage.rank, stage.chunk, turn, turn).first->second;
      from = std::min(from, turn);
      to = std::max(to, turn);
    };
    touch(stages[copy.stage]);
    for (int reader : copy.readers)
      touch(stages[reader]);
    for (const auto &[rank, span] : spans)
      held[span] += graph.buffers[copy.buffer].bytes;
  }

  const KernelGraph &graph;
  const Ranks &ranks;
  const Assignment &assignment;
  std::vector<Stage> stages;
  std::vector<Copy> copies;
  /// A stack of the copies that the kernels under way read.
  std::vector<int> sources;
  /// By buffer: its copies in the forward pass and in a recomputation.
  std::vector<int> first, again;
  /// By buffer and stage: copies of inputs, and of what is computed from constants.
  llvm::DenseMap<uint64_t, int> local;
  std::vector<llvm::SmallVector<int, 2>> holders;
  std::vector<int64_t> workspaces;
  /// Bytes by chunk, first turn and last turn.
  std::map<std::tuple<int, int, int>, int64_t> held;
  StageCosts costs;
};

} // namespace

StageCosts costStages(const KernelGraph &graph, const Ranks &ranks, const Assignment &assignment) {
  return StageWalker(graph, ranks, assignment).walk();
}

std::vector<int64_t> estimatePeaks(const PipelineCosts &costs, const std::vector<int> &placement,
                                   const std::vector<double> &inFlight) {
  std::vector<int64_t> peaks = costs.residentBytes, most(peaks.size());
  std::vector<std::array<int64_t, kChunkKinds.size()>> passing(placement.size());
  for (const auto &[chunk, from, to, bytes, needsRecomputation] : costs.holdings) {
    if (from == RunKind::Forward && to != RunKind::Forward) {
      peaks[placement[chunk]] += std::llround(static_cast<double>(bytes) * inFlight[chunk]);
      continue;
    }
    for (int turn = turnOf(from); turn <= turnOf(to); ++turn)
      most[placement[chunk]] = std::max(most[placement[chunk]], passing[chunk][turn] += bytes);
  }
  std::ranges::transform(peaks, most, peaks.begin(), std::plus{});
  return peaks;
}

} // namespace gpipe
