// Carries out one rank's list of actions.

#pragma once

#include "comm/Processes.h"
#include "core/Collective.h"
#include "core/Context.h"
#include "core/GradientMeter.h"
#include "core/Gradients.h"
#include "core/RankMemory.h"
#include "core/Recordings.h"

namespace gpipe::runtime {

/// A lookup has met an index out of range.
class BadIndex : public SharedError {
public:
  using SharedError::SharedError;
};

/// Takes all that its steps need when it is constructed. It uses its device from one thread.
class Rank {
public:
  /// `number` is its place in the mesh.
  Rank(const Session &session, RankMemory &memory, int number);

  /// Starts the pipeline's turn, after another has used the transient memory.
  void takeTurn();

  /// Runs each fragment, transfer and collective once, on whatever the arena holds. A first use may
  /// wait for the whole device, which inside a step could close a cycle of waits.
  void rehearse();
  /// Has the device record the runs, to replay them in every step.
  void recordRuns();

  /// Takes a step, or if it pauses, what comes before the update. It waits for this rank's
  /// device, and for other ranks only where it needs their messages. With `accumulates`, it adds to
  /// the gradients of the step before, which has had no update.
  void startStep(int64_t batch, const Feed &feed, bool accumulates = false);
  /// The same, but it may owe some outputs, which the next step hands over while it computes. So a
  /// stream ends with `deliverOutputs`, and starts with `dropOutputs` in case one was interrupted.
  void streamStep(int64_t batch, const Feed &feed, bool accumulates = false);
  bool owesOutputs() const { return io.owesOutputs(); }
  void deliverOutputs() { io.download({}, 0); }
  void dropOutputs() { io.dropOutputs(); }
  /// With a loan: the actions before the pause, or those after it.
  void runPass(bool isBackward);
  /// Whether the gradients were inspected, and must not be applied.
  bool overflowed() const { return *overflowFlag() != 0 || !describeBadIndex().empty(); }
  /// Says which lookup has met an index out of range since the flags were cleared, or returns "".
  std::string describeBadIndex() const;
  void clearFlags();
  void addNormsTo(SquaredNorms &norms) const { meter->addTo(norms); }
  /// After a step whose update was skipped: a weight whose gradient is not finite, or "".
  std::string findNonFiniteGradient();
  /// Only the step's forward runs. It spoils the accumulators.
  void runForward(int64_t newBatch, const Feed &feed);
  /// The rest of a step that pauses.
  void finishStep(bool updates);

  /// With a sharded optimizer, a step starts by gathering the weights. Another pipeline needs that
  /// too, so all ranks call this before its turn.
  void gatherWeights();

  /// Says that the last step's gradients are no longer needed.
  void discardAccumulators() { device.discard(accumulators()); }
  Gradients &gradients() { return sums; }

  void printMethods(std::ostream &os) const;

  const gpipe_rank &tables;

private:
  Memory takeArena();
  std::vector<char *> locateFrames() const;
  std::vector<PortSet> findPorts() const;
  Routine prepareRoutine(int index, const gpipe_routine &routine);
  void timeRoutine(int index, const gpipe_routine &description, Routine &routine);
  void checkAllocation() const;
  void openBatch(int64_t newBatch, const Feed &feed, bool startsSums);
  Action makeAction(const gpipe_action &action);
  std::function<void()> makePost(int subject, int microBatch, size_t ticket);
  void chooseRecordings(const Feed &feed);
  void perform(size_t index, const Action &action);
  bool admitRun(const gpipe_action &run);
  void afterAction(size_t index, Time end);
  void poll();
  void inspectAccumulators();
  /// Lets the device use any lent weights and ports, while the result lives.
  std::vector<Memory> borrow();

  char *const *framesOf(int microBatch) const {
    return frames.data() + microBatch * frames.size() / pipeline.micro_batches;
  }
  FragmentRun runOf(int fragment, int microBatch) const {
    return {&tables.fragments.items[fragment], framesOf(microBatch), microBatch, positions};
  }
  FragmentRun pieceOf(const gpipe_action &action) const {
    FragmentRun run = runOf(action.subject, action.micro_batch);
    run.firstLaunch = action.first_launch;
    run.endLaunch = action.end_launch;
    run.lane = action.lane;
    run.extents = &extents[action.micro_batch];
    return run;
  }

  std::span<std::byte> accumulators() const {
    return {arena.get() + tables.frames.items[GPIPE_ACCUMULATOR_FRAME],
            static_cast<size_t>(tables.accumulator_bytes)};
  }
  size_t ticketOf(size_t transfer, int microBatch) const {
    return CollectiveQueue::kTickets + transfer * pipeline.micro_batches + microBatch;
  }
  int *overflowFlag() const { return reinterpret_cast<int *>(flags.get()); }
  int *badIndexFlag(gpipe_int routine) const { return overflowFlag() + 1 + routine; }

  const Session &session;
  RankMemory &memory;
  Device &device;
  const gpipe_program &program;
  const gpipe_pipeline &pipeline;
  int number, replica;
  GroupPositions positions;
  /// The batch of the latest step, and how many steps have begun.
  int64_t batch = 0, steps = 0;
  int runsQueued = 0;
  Time actionStart, routineStart;
  /// By lane: when its run would have started, had the other lane's pieces not come between.
  std::array<Time, 3> runStarts, pieceEnds;
  /// The routines that can meet an index out of range.
  std::set<gpipe_int> lookups;
  /// By micro-batch, in the present step.
  std::vector<Extents> extents;

  Memory arena, flags;
  std::vector<char *> frames;
  Gradients sums{pipeline, number, framesOf(pipeline.micro_batches - 1), accumulators(), device};
  std::vector<PortSet> portsOfFragments;
  IoStaging io;
  CollectiveQueue launchedCollectives{device, pipeline.mesh, number};
  ExpertExchange exchange{device, session.platform, launchedCollectives};
  RoutineSet routines;
  Dispatcher dispatcher;
  Recordings recordings{device, dispatcher, routines};
  /// By the index of a run among the actions.
  std::map<size_t, size_t> recordedRuns;
  bool hasUnrecordedRuns = false;
  /// The fragments that cannot finish without the other ranks of the stage.
  std::set<int> jointFragments;
  std::optional<GradientMeter> meter;
  std::vector<Collective> collectives;
  std::vector<Action> actions;
  /// How many actions `startStep` issues. If there is a next one, it is the update.
  size_t startingActions;
  /// By index, the pieces of the update without their launches.
  std::map<size_t, Action> skippedUpdate;
};

} // namespace gpipe::runtime
