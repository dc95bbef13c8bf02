#include "Plan/Estimate.h"
#include "Sharding/Buckets.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SmallSet.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

namespace gpipe {
namespace {

using Role = KernelGraph::Buffer::Role;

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

class FragmentWalker {
public:
  FragmentWalker(const KernelGraph &graph, const Ranks &ranks, const Assignment &assignment)
      : graph(graph), ranks(ranks), assignment(assignment), first(graph.buffers.size(), -1),
        again(graph.buffers.size(), -1), holders(graph.buffers.size()), workspaces(ranks.size()) {
    const std::vector<int> &placement = assignment.form.placement;
    for (int chunk = 0; chunk < std::ssize(placement); ++chunk)
      for (RunKind kind : kChunkKinds)
        fragments.push_back({chunk, kind, placement[chunk]});
    for (int rank = 0; rank < ranks.size(); ++rank)
      fragments.push_back({rank, RunKind::Update, rank});
    copies.reserve(2 * graph.buffers.size());
    costs.runOf = findRuns(graph, assignment);
    costs.runsAgain.resize(graph.kernels.size());
    costs.ranks.resize(ranks.size());
    costs.pipeline.durations.resize(placement.size());
    costs.pipeline.exchanges.resize(placement.size());
    costs.pipeline.updates.resize(ranks.size());
    costs.pipeline.residentBytes.resize(ranks.size());
  }

  Estimate walk() && {
    for (int number = 0; number < std::ssize(graph.kernels); ++number)
      if (int unit = graph.kernels[number].unit; unit >= 0)
        runOwn(number, fragmentOf(assignment.chunkOf[unit], costs.runOf[number]));
    for (int number = 0; number < std::ssize(graph.kernels); ++number)
      if (graph.kernels[number].writesGlobals)
        runUpdate(number);
    bool hasPairs = assignment.form.pairsRuns &&
                    std::ranges::any_of(graph.kernels, &KernelGraph::Kernel::isExchange);
    for (int rank = 0; rank < ranks.size(); ++rank)
      costs.pipeline.residentBytes[rank] += (hasPairs ? 2 : 1) * workspaces[rank];
    addDependencies();
    addHoldings();
    addCollectives();
    return std::move(costs);
  }

private:
  struct Fragment {
    int chunk;
    RunKind kind;
    int rank;
    /// How many kernels it has so far.
    int length = 0;
    /// Those of its accumulators, in the order in which they become complete.
    llvm::SmallVector<int, 0> accumulators;
  };

  /// A buffer as one fragment writes it.
  struct Copy {
    int buffer, fragment, written, lastRead;
    /// Fragments other than its own.
    llvm::SmallVector<int, 2> readers;
    /// For each of those, its last kernel that reads this.
    llvm::SmallVector<int, 2> lastReads;

    void noteRead(int reader, int kernel) {
      if (reader == fragment) {
        lastRead = kernel;
      } else if (auto *known = llvm::find(readers, reader); known != readers.end()) {
        lastReads[known - readers.begin()] = kernel;
      } else {
        readers.push_back(reader);
        lastReads.push_back(kernel);
      }
    }
  };

  static int fragmentOf(int chunk, RunKind kind) {
    return chunk * static_cast<int>(kChunkKinds.size()) + turnOf(kind);
  }
  static uint64_t keyOf(int buffer, int place) { return uint64_t(buffer) << 32U | unsigned(place); }

  bool isRecomputedFor(int buffer, const Fragment &fragment) const {
    return !assignment.recomputed.empty() && assignment.recomputed[buffer] &&
           fragment.kind != RunKind::Forward && fragment.kind != RunKind::Update &&
           assignment.chunkOf[graph.unitOf(buffer)] == fragment.chunk;
  }

  void runOwn(int number, int fragment) {
    recomputeFor(number, fragment);
    run(number, fragment, [&](int buffer, int copy) { first[buffer] = copy; });
  }

  void recomputeFor(int reader, int fragment) {
    llvm::SmallVector<int> missing, pending{reader};
    while (!pending.empty()) {
      const KernelGraph::Kernel &kernel = graph.kernels[pending.back()];
      pending.pop_back();
      for (int input : kernel.inputs)
        if (int producer = graph.buffers[input].producer;
            isRecomputedFor(input, fragments[fragment]) && !costs.runsAgain[producer]) {
          costs.runsAgain[producer] = true;
          missing.push_back(producer);
          pending.push_back(producer);
        }
    }
    std::ranges::sort(missing);
    int host = fragmentOf(fragments[fragment].chunk, assignment.recompute == Recompute::Auto
                                                         ? RunKind::Backward
                                                         : RunKind::Recompute);
    int rank = fragments[host].rank;
    for (int number : missing) {
      run(number, host, [&](int buffer, int copy) { again[buffer] = copy; });
      costs.ranks[rank].recomputeUs += graph.kernels[number].time[ranks.kinds[rank]];
    }
  }

  /// Also those that read it once it is gathered.
  llvm::SmallVector<int> readersOfGlobal(const KernelGraph::Buffer &global) const {
    llvm::SmallVector<int> readers(global.readers.begin(), global.readers.end());
    for (int reader : global.readers)
      if (const KernelGraph::Kernel &kernel = graph.kernels[reader];
          kernel.unit < 0 && kernel.kind != RunKind::Update)
        for (int result : kernel.results)
          llvm::append_range(readers, graph.buffers[result].readers);
    return readers;
  }

  /// Every rank that reads a weight updates it, or else the first.
  void runUpdate(int number) {
    llvm::SmallSet<int, 2> updaters;
    int64_t usedBytes = 0, expertBytes = 0;
    for (int input : graph.kernels[number].inputs) {
      const KernelGraph::Buffer &buffer = graph.buffers[input];
      bool isUsed = false;
      if (buffer.role == Role::Resident)
        for (int reader : readersOfGlobal(buffer))
          if (int unit = graph.kernels[reader].unit; unit >= 0) {
            updaters.insert(assignment.form.placement[assignment.chunkOf[unit]]);
            isUsed = true;
          }
      (buffer.contributors > GPIPE_EXPERT_GROUP ? expertBytes : usedBytes) +=
          isUsed ? buffer.sentBytes : 0;
    }
    if (updaters.empty())
      updaters.insert(0);
    for (int rank : updaters) {
      costs.ranks[rank].traffic.weightBytes += usedBytes;
      costs.ranks[rank].traffic.expertWeightBytes += expertBytes;
      run(number, static_cast<int>(fragments.size()) - ranks.size() + rank, [](int, int) {});
    }
  }

  void run(int number, int fragment, const std::function<void(int, int)> &noteResult) {
    const KernelGraph::Kernel &kernel = graph.kernels[number];
    size_t start = sources.size();
    for (int input : kernel.inputs)
      if (int copy = provide(input, fragment); copy >= 0)
        sources.push_back(copy);
    auto &[chunk, kind, rank, length, accumulators] = fragments[fragment];
    for (int source : std::span(sources).subspan(start))
      copies[source].noteRead(fragment, length);
    sources.resize(start);
    for (int result : kernel.results) {
      noteResult(result, static_cast<int>(copies.size()));
      copies.push_back({result, fragment, length, length});
    }
    ++length;

    double time = kernel.time[ranks.kinds[rank]] +
                  (kind == RunKind::Forward ? 0 : kernel.moreInBackwardUs) +
                  (assignment.form.splitsBackward ? kernel.moreIfSplitUs : 0);
    workspaces[rank] = std::max(workspaces[rank], kernel.workspaceBytes);
    costs.pipeline.residentBytes[rank] += kernel.stagedBytes;
    if (kind == RunKind::Update) {
      costs.pipeline.updates[rank] += time;
      return;
    }
    costs.pipeline.durations[chunk][static_cast<size_t>(kind)] += time;
    PipelineCosts::Exchanges &exchanges =
        costs.pipeline.exchanges[chunk][static_cast<size_t>(kind)];
    exchanges.count += kernel.isExchange ? 1 : 0;
    exchanges.hideable += kernel.hideableUs;
    costs.ranks[rank].forwardUs += kind == RunKind::Forward ? time : 0;
    costs.ranks[rank].sharedUs += kernel.isShared ? time : 0;
  }

  /// The copy of a buffer that a fragment reads, which is made now if it is the fragment's own.
  /// Returns -1 for a resident.
  int provide(int number, int fragment) {
    if (graph.unitOf(number) >= 0)
      return isRecomputedFor(number, fragments[fragment]) ? again[number] : first[number];
    const KernelGraph::Buffer &buffer = graph.buffers[number];
    bool isResident = buffer.role == Role::Resident;
    if (auto &known = holders[number];
        std::ranges::find(known, fragments[fragment].rank) == known.end()) {
      known.push_back(fragments[fragment].rank);
      costs.pipeline.residentBytes[known.back()] += isResident ? buffer.bytes : buffer.stagedBytes;
    }
    if (isResident)
      return -1;
    if (!local.contains(keyOf(number, fragment))) {
      auto note = [&](int result, int copy) { local[keyOf(result, fragment)] = copy; };
      if (buffer.producer >= 0) {
        run(buffer.producer, fragment, note);
      } else {
        note(number, static_cast<int>(copies.size()));
        copies.push_back(
            {number, fragment, fragments[fragment].length, fragments[fragment].length});
      }
    }
    return local.at(keyOf(number, fragment));
  }

  /// A fragment sends each rank one transfer a micro-batch, and one with the accumulators.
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
        int rank = fragments[reader].rank;
        if (rank == fragments[copy.fragment].rank &&
            (fragments[reader].chunk == fragments[copy.fragment].chunk ||
             buffer.role == Role::Accumulator))
          continue;
        Transfer &transfer = transfers[{copy.fragment, rank, buffer.role == Role::Accumulator}];
        transfer.readers.insert(reader);
        if (std::ranges::find(served, rank) == served.end())
          transfer.bytes += static_cast<double>(buffer.sentBytes);
        served.push_back(rank);
      }
    }
    std::set<std::pair<int, int>> links;
    for (const auto &[key, transfer] : transfers) {
      const Fragment &source = fragments[std::get<0>(key)];
      int target = std::get<1>(key);
      double latency = 0;
      if (target != source.rank) {
        links.insert({source.rank, target});
        latency = ranks.link(source.rank, target).transferUs(transfer.bytes);
      }
      if (graph.hasCollectives && !std::get<2>(key)) // At both ends, it holds those up.
        for (const Fragment *end : {&source, &std::as_const(fragments[*transfer.readers.begin()])})
          costs.pipeline.durations[end->chunk][static_cast<size_t>(end->kind)] += latency;
      for (int reader : transfer.readers)
        costs.pipeline.dependencies.push_back(
            {source.chunk, source.kind, fragments[reader].chunk, fragments[reader].kind, latency});
    }
    costs.links.assign(links.begin(), links.end());
  }

  void addHoldings() {
    // For each fragment, the change in its scratch at each kernel.
    std::vector<std::vector<int64_t>> changes;
    changes.reserve(fragments.size());
    // By chunk. In the micro-batch that keeps them, they lie where their recomputed values would.
    std::map<int, int64_t> originals;
    for (const Fragment &fragment : fragments)
      changes.emplace_back(fragment.length + 2);
    for (const Copy &copy : copies) {
      const KernelGraph::Buffer &buffer = graph.buffers[copy.buffer];
      if (buffer.role == Role::Accumulator) {
        holdAccumulator(copy);
      } else if (!copy.readers.empty()) {
        holdShared(copy);
        if (isKept(copy)) { // Scratch has its place until it is written, and after its last read.
          auto *last = llvm::max_element(copy.readers);
          changes[copy.fragment][0] -= buffer.bytes;
          changes[copy.fragment][copy.written] += buffer.bytes;
          changes[*last][copy.lastReads[last - copy.readers.begin()] + 1] -= buffer.bytes;
        }
      } else if (isRestored(copy)) {
        originals[fragments[copy.fragment].chunk] += buffer.bytes;
      } else {
        changes[copy.fragment][copy.written] += buffer.bytes;
        changes[copy.fragment][copy.lastRead + 1] -= buffer.bytes;
      }
    }
    for (size_t number = 0; number < fragments.size(); ++number) {
      int64_t live = 0, most = 0;
      for (int64_t change : changes[number])
        most = std::max(most, live += change);
      if (const Fragment &fragment = fragments[number];
          fragment.kind != RunKind::Update && most > 0)
        held[{fragment.chunk, turnOf(fragment.kind), turnOf(fragment.kind)}] += most;
    }
    for (auto [chunk, bytes] : originals)
      costs.pipeline.holdings.push_back({chunk, RunKind::Forward, RunKind::Forward, bytes, true});
    for (const auto &[span, bytes] : held) {
      auto [chunk, from, to] = span;
      costs.pipeline.holdings.push_back({chunk, kChunkKinds[from], kChunkKinds[to], bytes});
    }
  }

  int countBuckets(const Fragment &fragment) const {
    int64_t total = 0, open = 0;
    for (int accumulator : fragment.accumulators)
      total += graph.buffers[accumulator].sentBytes;
    int closed = 0;
    for (int accumulator : fragment.accumulators) {
      open += graph.buffers[accumulator].bytes;
      if (open >= fullBucketBytes(total, ranks.replicas.copies())) {
        ++closed;
        open = 0;
      }
    }
    return closed + (open > 0 ? 1 : 0);
  }

  void addCollectives() {
    if (ranks.replicas.ranks() == 1)
      return;
    for (const Fragment &fragment : fragments)
      costs.ranks[fragment.rank].traffic.buckets += countBuckets(fragment);
    // They start once a rank has nothing more to send, so that they never hold the pipeline up.
    std::vector<double> backwardUs(ranks.size());
    for (const Fragment &fragment : fragments)
      if (fragment.kind == RunKind::WeightGradient ||
          (fragment.kind == RunKind::Backward && fragment.chunk == 0))
        backwardUs[fragment.rank] += costs.pipeline.duration(fragment.chunk, fragment.kind);
    for (int rank = 0; rank < ranks.size(); ++rank) {
      Estimate::Rank &own = costs.ranks[rank];
      own.collectiveUs =
          exposedCollectiveUs(ranks, rank, own.traffic, own.forwardUs, backwardUs[rank]);
      if (ranks.replicas.reduceInBf16 && graph.trains) // The buckets' rounded copies.
        costs.pipeline.residentBytes[rank] +=
            (own.traffic.accumulatorBytes[GPIPE_DATA_GROUP] +
             own.traffic.accumulatorBytes[GPIPE_EXPERT_DATA_GROUP]) /
            2;
      costs.pipeline.updates[rank] += own.collectiveUs;
    }
  }

  /// Whether only later fragments of its own chunk read it, and it has no original's layout.
  bool isKept(const Copy &copy) const {
    const Fragment &writer = fragments[copy.fragment];
    return (assignment.recompute != Recompute::ExceptLast || writer.kind != RunKind::Recompute) &&
           llvm::all_of(copy.readers, [&](int reader) {
             return fragments[reader].kind != RunKind::Update &&
                    fragments[reader].chunk == writer.chunk;
           });
  }

  /// Whether this is the forward pass's copy of a value that the last micro-batch keeps.
  bool isRestored(const Copy &copy) const {
    return assignment.recompute == Recompute::ExceptLast &&
           fragments[copy.fragment].kind == RunKind::Forward && again[copy.buffer] >= 0 &&
           !copies[again[copy.buffer]].readers.empty();
  }

  void holdAccumulator(const Copy &copy) {
    int64_t bytes = graph.buffers[copy.buffer].bytes;
    int home = fragments[copy.fragment].rank;
    costs.ranks[home].accumulatorBytes += bytes;
    gpipe_group contributors = graph.buffers[copy.buffer].contributors;
    if (contributors != GPIPE_SELF_GROUP)
      costs.ranks[home].traffic.accumulatorBytes[contributors] += bytes;
    if (contributors == GPIPE_DATA_GROUP)
      fragments[copy.fragment].accumulators.push_back(copy.buffer);
    costs.pipeline.residentBytes[home] += bytes;
    for (int reader : copy.readers)
      if (fragments[reader].rank != home)
        costs.pipeline.residentBytes[fragments[reader].rank] += bytes;
  }

  /// On each rank, the first chunk that has the value holds it until the rank's last use.
  void holdShared(const Copy &copy) {
    llvm::SmallMapVector<int, std::tuple<int, int, int>, 2> spans;
    auto touch = [&](const Fragment &fragment) {
      if (fragment.kind == RunKind::Update)
        return;
      int turn = turnOf(fragment.kind);
      auto &[chunk, from, to] =
          spans.try_emplace(fragment.rank, fragment.chunk, turn, turn).first->second;
      from = std::min(from, turn);
      to = std::max(to, turn);
    };
    touch(fragments[copy.fragment]);
    for (int reader : copy.readers)
      touch(fragments[reader]);
    for (const auto &[rank, span] : spans)
      held[span] += graph.buffers[copy.buffer].bytes;
  }

  const KernelGraph &graph;
  const Ranks &ranks;
  const Assignment &assignment;
  std::vector<Fragment> fragments;
  std::vector<Copy> copies;
  /// A stack of the copies that the kernels under way read.
  std::vector<int> sources;
  /// By buffer: its copies in the forward pass and in a recomputation.
  std::vector<int> first, again;
  /// By buffer and fragment: copies of inputs, and of what is computed from constants.
  llvm::DenseMap<uint64_t, int> local;
  std::vector<llvm::SmallVector<int, 2>> holders;
  std::vector<int64_t> workspaces;
  /// Bytes by chunk, first turn and last turn.
  std::map<std::tuple<int, int, int>, int64_t> held;
  Estimate costs;
};

} // namespace

Estimate estimatePlan(const KernelGraph &graph, const Ranks &ranks, const Assignment &assignment) {
  return FragmentWalker(graph, ranks, assignment).walk();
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
