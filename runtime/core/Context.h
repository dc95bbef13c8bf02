// What answers the calls that a fragment's generated code makes.

#pragma once

#include "core/Cancellation.h"
#include "core/IoStaging.h"
#include "core/RankMemory.h"
#include "core/RoutineSet.h"

struct gpipe_context {
  virtual ~gpipe_context() = default;

  virtual void launch(int routine, void *const *buffers) = 0;
  virtual void finish(int latest) = 0;
  virtual void readInput(int input, void *buffer) = 0;
  virtual void writeOutput(int output, const void *buffer) = 0;
  virtual void *lentWeight(gpipe_int offset) = 0;

  gpipe::runtime::GroupPositions positions{};
};

namespace gpipe::runtime {

/// One fragment, for one micro-batch.
struct FragmentRun {
  const gpipe_fragment *fragment;
  char *const *frames;
  int microBatch;
  GroupPositions positions{};
  /// As in `gpipe_action`. An input or output goes with the launch after it.
  int firstLaunch = 0, endLaunch = 0, lane = 0;
  /// Those of the micro-batch, in the present step.
  const Extents *extents = nullptr;
};

/// What a run would touch. It runs nothing.
class DryRun final : gpipe_context {
public:
  DryRun(const gpipe_program &program, const gpipe_pipeline &pipeline, const FragmentRun &run);

  PortSet ports;
  /// Each launch's routine, and its last buffer.
  std::vector<std::pair<int, std::span<std::byte>>> launches;
  /// Two runs of a fragment with the same addresses do the same work, unless it `hasBatchedPorts`.
  std::vector<const void *> addresses;
  bool hasBatchedPorts = false, waitsForOthers = false;
  /// The numbers of those that its routines stop at.
  std::set<int> extents;

private:
  void launch(int routine, void *const *buffers) override;
  void finish(int latest) override;
  void readInput(int input, void *buffer) override;
  void writeOutput(int output, const void *buffer) override;
  void *lentWeight(gpipe_int) override { return nullptr; }

  const gpipe_program &program;
  const gpipe_pipeline &pipeline;
};

/// Issues runs to a device, and checks for cancellation before each launch.
class Dispatcher final : gpipe_context {
public:
  Dispatcher(const gpipe_rank &tables, RankMemory &memory, RoutineSet &routines,
             CollectiveQueue &collectives, const IoStaging &io, Cancellation &cancellation);

  /// Without `launches`, the run only reads its inputs and writes its outputs.
  void issue(const FragmentRun &run, bool launches = true);

  /// Whether a launch also rehearses its routine at the other sizes.
  bool rehearses = false;
  /// Whether the step's sums start anew. Its first micro-batch then writes those that it can.
  bool startsSums = true;

private:
  /// Addresses, as ranges that do not overlap.
  struct Ranges {
    bool overlaps(const void *start, size_t bytes) const;
    void add(const void *start, size_t bytes);

    std::map<uintptr_t, uintptr_t> ends;
  };

  void launch(int routine, void *const *buffers) override;
  void finish(int latest) override;
  void readInput(int input, void *buffer) override;
  void writeOutput(int output, const void *buffer) override;
  void *lentWeight(gpipe_int offset) override { return loan->weights.at(offset); }
  bool isInPiece() const {
    return launched >= current.firstLaunch &&
           (current.endLaunch == 0 || launched < current.endLaunch);
  }
  void add(const Copy &copy);
  void flushCopies();

  RoutineSet &routines;
  CollectiveQueue &collectives;
  Device &device;
  const IoStaging &io;
  Cancellation &cancellation;
  const RankLoan *loan;
  /// By lane. Runs without one use the first's workspace.
  std::array<Memory, 3> workspaces;
  std::array<std::optional<Trip>, 3> trips;
  FragmentRun current{};
  int launched = 0;
  bool isLaunching = true;
  /// Copies with no launch between them go together, since most are a few bytes.
  std::vector<Copy> copies;
  Ranges written, read;
};

} // namespace gpipe::runtime
