// Proves that a finished program is safe to run. It sees only what the runtime will do, and shares
// no logic with the code that chose the order and the offsets.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace gpipe {

/// All that one rank does in a step, and where its buffers are.
struct RankListing {
  struct Tensor {
    std::string type;
    int64_t bytes;

    bool operator==(const Tensor &) const = default;
  };

  /// A fragment, the rank's end of a transfer, or a collective with the same rank of other
  /// replicas.
  struct Task {
    /// An optional fragment may be left out where its results have originals. An update changes the
    /// weights.
    enum Kind : uint8_t { Fragment, OptionalFragment, Update, Send, Receive, Collective } kind;
    /// For messages, as in "the forward fragment of chunk 1". A transfer's two ends have one name.
    std::string name;
    /// Whether it happens in the last micro-batch alone.
    bool isPerStep = false;
    int peer = -1;
    std::vector<Tensor> tensors;
    /// A collective changes these buffers, and follows the launch of `fragment` with this number.
    std::vector<int> buffers;
    int fragment = -1, afterLaunch = 0;

    /// For a fragment: whether it launches collectives, which queue behind all that is posted.
    bool waitsForOthers = false;
    /// For a collective: whether it fills in the weights that the last step's update has changed.
    bool gathersWeights = false;

    /// Whether it is posted and waited for.
    bool isTransfer() const { return kind == Send || kind == Receive || kind == Collective; }
  };

  struct Action {
    enum Verb : uint8_t { Run, Post, Wait } verb;
    int task, microBatch;
    /// Whether it happens inside the run before it, after its collective's `afterLaunch`.
    bool isWithinRun = false;
    /// Whether it happens inside the next run.
    bool isDeferred = false;
    /// Whether it is a run that takes turns with the one before it.
    bool isPaired = false;
  };

  struct Buffer {
    /// Weights and constants are resident. They and the accumulators last for the whole step.
    enum Kind : uint8_t { Transient, Accumulator, Resident } kind;
    int64_t frame, offset, bytes;
    /// The task that writes it, unless it is resident, and the other tasks that read it.
    int writer = -1;
    std::vector<int> readers;
    /// The first and last of the writer's launches that touch it, or for a resident, the update's.
    int firstLaunch = 0, lastLaunch = 0;
    /// The buffer that readers find at this one's address if its writer is left out.
    int original = -1;
    /// For an accumulator: whether no other rank adds to it.
    bool isOwn = false;
    /// By reader: the last of its launches that reads it, if that is known.
    std::map<int, int> lastReads;
  };

  std::vector<Task> tasks;
  std::vector<Action> actions;
  std::vector<Buffer> buffers;
  /// A row for each micro-batch, with the offset of each frame in the arena.
  std::vector<std::vector<int64_t>> frames;
  int64_t arenaBytes = 0;
  /// The start of `accumulatorFrame` is zeroed before each step.
  int64_t accumulatorFrame = -1, accumulatorBytes = 0;
  /// The sizes of the first frames, which are outside the arena and hold only residents.
  std::vector<int64_t> storeBytes;

  bool isStore(int64_t frame) const { return frame >= 0 && frame < std::ssize(storeBytes); }
};

/// Throws Error unless
///  - each task happens once for each micro-batch, fragments in their order, and updates last;
///  - the messages between two ranks pair up in order, type and size;
///  - every list finishes, though a message needs both its ends at the head of their ranks' one
/// communication stream, which the collectives of a run are on too (the error prints the wait
/// cycle);
///  - each task starts after its inputs are written;
///  - nothing touches a collective's buffers while it is under way, and with several `replicas`,
///    each accumulator is reduced once, after its last term and before it is read; and
///  - no byte is reused while it is live.
/// Tasks, buffers, peers and micro-batches must be named by numbers that exist.
///
/// The `replicas`, here all ranks of a stage, run these same lists, and meet only in collectives.
/// What one can do, all can do in step, so the proof follows just one, whose collectives complete
/// when they reach the head of the stream.
void verifyListings(const std::vector<RankListing> &ranks, int microBatches, int replicas = 1);

} // namespace gpipe
