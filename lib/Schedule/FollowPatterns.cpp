// Plays a pattern at the real costs. Its ticks become priorities: a free rank takes the first run
// that is ready, and so fills the gaps of warming up, of cooling down and of uneven chunks.

#include "Schedule/Patterns.h"

#include <algorithm>
#include <limits>
#include <queue>

namespace gpipe {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

/// No one way to fill gaps is best for all costs, so several are tried.
struct Policy {
  /// Whether weight gradients wait for a gap or for their memory to be needed, not for their tick.
  bool defersWeights;
  /// The share of a run that must fit in the gap before a more urgent one.
  double fit;
};

/// Those that most often win come first.
constexpr std::array<Policy, 6> kPolicies{
    {{true, 0.5}, {false, 0.5}, {false, 1}, {true, 0}, {true, 1}, {false, 0}}};

/// The runs of one kind on one chunk, which take the micro-batches in order.
struct Fragment {
  RunKind kind;
  int chunk, rank, tick;
  /// `lead` is the recomputation in a backward run's duration, which needs no gradient.
  double duration, lead = 0;
  /// The fragment before it in the chain, and the latency from there.
  int source = -1;
  double latency = 0;
  /// The fragment after it, weight gradients aside.
  int sink = -1;
  /// Of the runs that have started.
  std::vector<double> ends;

  int started() const { return static_cast<int>(ends.size()); }
};

/// A chunk's fragments are numbered together, in this order.
enum : uint8_t { Forward, Backward, Weights, FragmentsAChunk };

std::vector<Fragment> chainFragments(const Pattern &pattern, const std::vector<int> &placement,
                                     const PipelineCosts &costs) {
  std::vector<Fragment> fragments;
  int chunks = std::ssize(placement);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    auto add = [&](RunKind kind, int tick, int source) {
      double lead = kind == RunKind::Backward ? costs.duration(chunk, RunKind::Recompute) : 0;
      fragments.push_back(
          {kind, chunk, placement[chunk], tick, lead + costs.duration(chunk, kind), lead, source});
    };
    int first = chunk * FragmentsAChunk;
    add(RunKind::Forward, pattern.ticks[chunk].forward, std::max(-1, first - FragmentsAChunk));
    add(RunKind::Backward, pattern.ticks[chunk].backward,
        chunk + 1 == chunks ? first : first + FragmentsAChunk + Backward);
    add(RunKind::WeightGradient, pattern.ticks[chunk].weightGradient, first + Backward);
  }
  for (int number = 0; number < std::ssize(fragments); ++number)
    if (fragments[number].source >= 0 && fragments[number].kind != RunKind::WeightGradient)
      fragments[fragments[number].source].sink = number;
  for (auto [from, fromKind, to, toKind, latency] : costs.dependencies) {
    bool goesForward = fromKind == RunKind::Forward && toKind == fromKind && to == from + 1;
    bool goesBack = fromKind == RunKind::Backward && toKind != RunKind::Update && to == from - 1;
    if (goesForward || goesBack) {
      Fragment &fragment = fragments[to * FragmentsAChunk + (goesForward ? Forward : Backward)];
      fragment.latency = std::max(fragment.latency, latency);
    }
  }
  return fragments;
}

/// No rank takes memory that the pattern's earlier runs will need. So the first run left in the
/// pattern can always start, and the play always ends.
class Play {
public:
  Play(const Pattern &pattern, Policy policy, const std::vector<int> &placement, int microBatches,
       const PipelineCosts &costs)
      : pattern(pattern), policy(policy), microBatches(microBatches),
        fragments(chainFragments(pattern, placement, costs)), ranks(pattern.limits.size()) {
    for (int chunk = 0; chunk < std::ssize(placement); ++chunk)
      ranks[placement[chunk]].chunks.push_back(&fragments[chunk * FragmentsAChunk]);
    for (Fragment &fragment : fragments)
      fragment.ends.reserve(microBatches);
    orders.resize(ranks.size());
    for (size_t rank = 0; rank < ranks.size(); ++rank)
      orders[rank].reserve(ranks[rank].chunks.size() * FragmentsAChunk * microBatches + 1);

    wake(placement.front(), 0);
    while (!alarms.empty()) {
      auto [now, rank] = alarms.top();
      alarms.pop();
      if (now == ranks[rank].alarm)
        act(rank, now);
    }
    for (size_t rank = 0; rank < ranks.size(); ++rank)
      stepUs =
          std::max(stepUs, ranks[rank].freeAt + (costs.updates.empty() ? 0 : costs.updates[rank]));
  }

  RankOrders orders;
  double stepUs = 0;

private:
  struct Rank {
    /// The first fragment of each.
    std::vector<Fragment *> chunks;
    double freeAt = 0, alarm = kNever;
    int held = 0, deferred = 0, released = 0;
  };

  int nextTick(const Fragment &fragment) const {
    return fragment.tick + pattern.period * fragment.started();
  }

  /// When the fragment's next run has its input, or never if the source has yet to start on that.
  double readyAt(const Fragment &fragment) const {
    if (fragment.source < 0)
      return 0;
    const Fragment &source = fragments[fragment.source];
    return source.started() > fragment.started()
               ? source.ends[fragment.started()] + fragment.latency - fragment.lead
               : kNever;
  }

  /// The soonest that an input can arrive whose source has yet to start.
  double soonestAt(const Fragment &fragment, double now) const {
    const Fragment &source = fragments[fragment.source];
    return std::max(now, ranks[source.rank].freeAt) + source.duration + fragment.latency -
           fragment.lead;
  }

  /// Whether the rank's other chunk still has room for its earlier forward runs after this one.
  bool leavesRoom(const Fragment &forward) const {
    const Rank &rank = ranks[forward.rank];
    const Fragment &other =
        *rank.chunks[rank.chunks.front() == &forward ? rank.chunks.size() - 1 : 0];
    if (other.started() == microBatches || nextTick(other) >= nextTick(forward))
      return true;
    // The runs of `fragment` before the other chunk's forward run `n` number n + lead(fragment).
    auto lead = [&](const Fragment &fragment) {
      int ticks = other.tick - fragment.tick;
      return ticks > 0 ? ticks / pattern.period + 1 : -(-ticks / pattern.period);
    };
    // What is held grows with n until the pattern releases more than has been already.
    int worst = std::min(microBatches - 1, (nextTick(forward) - other.tick) / pattern.period);
    for (const Fragment *chunk : rank.chunks)
      worst = std::min(worst, chunk[Weights].started() - lead(chunk[Weights]));
    worst = std::max(worst, other.started());
    int held = forward.started() + 1 + worst + 1;
    for (const Fragment *chunk : rank.chunks)
      held -= std::max(chunk[Weights].started(), worst + lead(chunk[Weights]));
    return held <= pattern.limits[forward.rank].held;
  }

  /// The rank's most overdue weight gradient, if any can run.
  Fragment *nextWeights(const Rank &rank) const {
    Fragment *next = nullptr;
    for (Fragment *chunk : rank.chunks)
      if (chunk[Weights].started() < chunk[Backward].started() &&
          (!next || nextTick(chunk[Weights]) < nextTick(*next)))
        next = &chunk[Weights];
    return next;
  }

  /// Starts the free rank's most urgent run that is ready and fits, or sleeps until one is ready.
  void act(int number, double now) {
    Rank &rank = ranks[number];
    rank.alarm = kNever;
    Pattern::Limits limits = pattern.limits[number];
    Fragment *weights = nextWeights(rank);

    std::array<std::pair<int, Fragment *>, 5> queue;
    size_t count = 0;
    auto enqueue = [&](int priority, Fragment *fragment) {
      size_t place = count++;
      for (; place > 0 && queue[place - 1].first > priority; --place)
        queue[place] = queue[place - 1];
      queue[place] = {priority, fragment};
    };
    for (Fragment *chunk : rank.chunks)
      for (Fragment *fragment : {&chunk[Forward], &chunk[Backward]})
        if (fragment->started() < microBatches)
          enqueue(nextTick(*fragment), fragment);
    bool needsMemory = rank.released + limits.held < std::ssize(rank.chunks) * microBatches;
    if (weights)
      enqueue(needsMemory && !policy.defersWeights ? nextTick(*weights)
                                                   : std::numeric_limits<int>::max(),
              weights);

    double gapEnd = kNever, alarm = kNever;
    for (size_t place = 0; place < count; ++place) {
      Fragment *fragment = queue[place].second;
      bool isForward = fragment->kind == RunKind::Forward;
      if (isForward && !leavesRoom(*fragment))
        continue;
      double ready = readyAt(*fragment);
      // At a limit, a weight gradient makes room in the run's place.
      if (isForward ? rank.held == limits.held
                    : fragment != weights && rank.deferred == limits.deferred) {
        if (!weights)
          continue;
        if (ready < kNever) {
          fragment = weights;
          ready = now;
        }
      }
      if (ready > now) {
        alarm = std::min(alarm, ready);
        gapEnd = std::min(gapEnd, ready < kNever ? ready : soonestAt(*fragment, now));
      } else if (policy.fit == 0 || now + policy.fit * fragment->duration <= gapEnd) {
        return start(*fragment, now);
      }
    }
    wake(number, alarm);
  }

  void start(Fragment &fragment, double now) {
    Rank &rank = ranks[fragment.rank];
    orders[fragment.rank].push_back({fragment.kind, fragment.started(), fragment.chunk});
    rank.freeAt = now + fragment.duration;
    fragment.ends.push_back(rank.freeAt);
    bool releases = fragment.kind == RunKind::WeightGradient;
    rank.held += (fragment.kind == RunKind::Forward) - releases;
    rank.deferred += (fragment.kind == RunKind::Backward) - releases;
    rank.released += releases;
    wake(fragment.rank, now);
    if (fragment.sink >= 0)
      wake(fragments[fragment.sink].rank, now);
  }

  void wake(int number, double time) {
    Rank &rank = ranks[number];
    if (time = std::max(time, rank.freeAt); time < rank.alarm)
      alarms.emplace(rank.alarm = time, number);
  }

  const Pattern &pattern;
  Policy policy;
  int microBatches;
  std::vector<Fragment> fragments;
  std::vector<Rank> ranks;
  using Alarm = std::pair<double, int>;
  std::priority_queue<Alarm, std::vector<Alarm>, std::greater<>> alarms;
};

} // namespace

RankOrders followPatterns(const std::vector<Pattern> &patterns, const std::vector<int> &placement,
                          int microBatches, const PipelineCosts &costs) {
  // Later plays seldom gain 1%, so a large schedule gets fewer.
  constexpr int64_t kMostRuns = 200'000;
  int64_t runs = std::ssize(placement) * FragmentsAChunk * microBatches;
  int64_t plays = std::max<int64_t>(1, kMostRuns / runs);
  RankOrders best;
  double bestUs = kNever;
  for (Policy policy : kPolicies)
    for (const Pattern &pattern : patterns) {
      if (plays-- == 0)
        return best;
      if (Play play(pattern, policy, placement, microBatches, costs);
          best.empty() || play.stepUs < bestUs) {
        best = std::move(play.orders);
        bestUs = play.stepUs;
      }
    }
  return best;
}

} // namespace gpipe
