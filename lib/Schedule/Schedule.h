// Orders of work for the ranks of a pipeline. A model is cut into chunks, numbered in forward
// order, and each chunk is on one rank.

#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace gpipe {

/// Numbered like `pipe::FragmentKind`. Where the backward pass is split, `Backward` is the input
/// gradient alone.
enum class RunKind : uint8_t { Forward, Backward, Update, WeightGradient, Recompute };

struct FragmentRun {
  RunKind kind;
  /// An update has the number of the last micro-batch.
  int microBatch;
  /// An update has the number of its rank.
  int chunk;
  /// Whether it takes turns with the run before it, where both have exchanges.
  bool isPaired = false;

  bool operator==(const FragmentRun &) const = default;
};

/// What each rank runs, in order.
using RankOrders = std::vector<std::vector<FragmentRun>>;

struct Schedule {
  /// The rank of each chunk.
  std::vector<int> placement;
  bool splitsBackward = false;
  RankOrders orders;
  /// Sentences for the user.
  std::vector<std::string> notes;
};

/// What must be known of a schedule before the model can be cut for it.
struct ScheduleForm {
  std::vector<int> placement;
  bool splitsBackward = false;
  /// Whether it has the chunks of `VocabularyChunks`.
  bool splitsVocabulary = false;
  bool pairsRuns = false;
};

/// Times are in microseconds.
struct PipelineCosts {
  /// A run needs another of the same micro-batch, and `latency` more for the transfer. For an
  /// update, the chunk is a rank and the micro-batch is the last.
  struct Dependency {
    int fromChunk;
    RunKind fromKind;
    int to;
    RunKind toKind;
    double latency;
  };

  /// Each micro-batch holds `bytes` from the start of one run to the end of another. What an update
  /// takes, it takes once, on the chunk's rank.
  struct Holding {
    int chunk;
    RunKind from, to;
    int64_t bytes;
    /// Whether a micro-batch that is not recomputed does without it.
    bool needsRecomputation = false;
  };

  /// Those of one run, and the part of their time that can pass while another run computes.
  struct Exchanges {
    int count = 0;
    double hideable = 0;
  };

  Exchanges exchangesOf(FragmentRun run) const {
    return exchanges.empty() || run.kind == RunKind::Update
               ? Exchanges()
               : exchanges[run.chunk][static_cast<size_t>(run.kind)];
  }
  /// Whether two runs that follow each other do take turns.
  bool arePair(FragmentRun first, FragmentRun second) const {
    return second.isPaired && exchangesOf(first).count > 0 && exchangesOf(second).count > 0;
  }
  double duration(int chunk, RunKind kind) const {
    return durations[chunk][static_cast<size_t>(kind)];
  }

  /// By chunk and kind.
  std::vector<std::array<double, 5>> durations;
  /// By rank; empty if updates take no time.
  std::vector<double> updates;
  /// Beyond these, a micro-batch always takes a chunk's runs in the order of `kChunkKinds`.
  std::vector<Dependency> dependencies;
  std::vector<Holding> holdings;
  /// By rank; empty for none.
  std::vector<int64_t> residentBytes;
  /// By rank, or empty: work is put off only while the rank stays under this.
  std::vector<int64_t> roomBytes;
  /// By chunk and kind; empty for none.
  std::vector<std::array<Exchanges, 5>> exchanges;
};

inline constexpr std::array kChunkKinds{RunKind::Forward, RunKind::Recompute, RunKind::Backward,
                                        RunKind::WeightGradient};

/// A kind's place in `kChunkKinds`. An update comes after them all.
inline int turnOf(RunKind kind) {
  constexpr std::array<int, 5> kByKind{0, 2, kChunkKinds.size(), 3, 1};
  return kByKind[static_cast<size_t>(kind)];
}

/// The schedules for training. "forward" is the one for inference.
inline constexpr std::array<std::string_view, 8> kScheduleNames{
    "gpipe", "1f1b", "interleaved", "zero-bubble", "zb-v", "v-half", "v-min", "dualpipe-v"};

/// With `chunksARank` of 0, the schedule's own number. Throws UsageError for an unknown name, and
/// for what the schedule cannot do.
ScheduleForm formOf(std::string_view name, int ranks, int chunksARank = 0);

/// Each chunk takes the micro-batches in order, and each rank ends in an update. The orders hold no
/// recomputation, but allow for its time. They finish whatever skips join the chunks. "forward"
/// takes any form, and the others throw UsageError unless it is theirs.
Schedule buildSchedule(std::string_view name, const ScheduleForm &form, int microBatches,
                       const PipelineCosts &costs);

/// Removes runs, and leaves their partners unpaired.
void eraseRuns(std::vector<FragmentRun> &order, const std::function<bool(FragmentRun)> &isErased);

/// Puts a recomputation before each backward run or its pair, in place of any that the schedule
/// has.
void addRecomputation(Schedule &schedule, bool exceptLast);

/// Reads PyTorch's CSV: a row a rank, of cells such as 2F0, 2I0, 2W0 and 1B3, and our 2R0 for a
/// recomputation. Throws Error unless it is complete and can finish. It may be forward runs alone.
Schedule readScheduleCsv(const std::string &text, const std::string &fileName);
std::string formatScheduleCsv(const Schedule &schedule);

/// The run as a cell of the CSV, or "the update".
std::string formatRun(FragmentRun run, bool splitsBackward);

int microBatchesOf(const Schedule &schedule);
bool hasPairs(const Schedule &schedule);
bool hasBackward(const Schedule &schedule);

/// By chunk, the micro-batches that it holds when its rank holds the most; at least 1.
std::vector<double> inFlight(const Schedule &schedule);

} // namespace gpipe
