// A rank's routines, each at the sizes that it has met.

#pragma once

#include "core/Device.h"
#include "core/ExpertExchange.h"
#include "core/Feed.h"

#include <map>
#include <optional>
#include <set>

namespace gpipe::runtime {

/// A routine on packed tensors runs as a copy that is cut to their live rows. A loop runs here too,
/// since its calls are routines, and a collective starts here.
class RoutineSet {
public:
  /// It gets a routine's number, and a description that lasts as long as the set.
  using Prepare = std::function<Routine(int number, const gpipe_routine &)>;

  /// With `preparesAllSizes`, nothing is left to prepare inside a step. Otherwise a size is
  /// prepared when it is first met, and may take `workspaceLimit` if that is more than its reserve.
  RoutineSet(const gpipe_program &program, std::span<const gpipe_int> numbers, Device &device,
             CollectiveQueue &collectives, ExpertExchange &exchange, Prepare prepare,
             ExtentLadder ladder, bool preparesAllSizes, size_t workspaceLimit);

  size_t workspaceBytes() const { return mostWorkspace; }
  /// At full size.
  const std::string &methodOf(int number) const {
    return sizes[number].rbegin()->second.prepared.method;
  }

  void run(int number, void *const *buffers, std::span<const gpipe_int> extents,
           std::byte *workspace);
  /// Whether the routine adds to its last buffer, and can write the first term there instead.
  bool canStartSum(int number) const;
  /// Does that, so the buffer may hold anything.
  void startSum(int number, void *const *buffers, std::span<const gpipe_int> extents,
                std::byte *workspace);
  /// Like `run`, but of an exchange it only starts the trip, and returns that.
  std::optional<Trip> start(int number, void *const *buffers, std::span<const gpipe_int> extents,
                            std::byte *workspace);
  void takeRounds(Trip &trip);
  void finish(const Trip &trip) { exchange.finish(trip); }
  /// Runs a library call once at each of the smaller sizes that are prepared, since a size may
  /// bring kernels of its own. It does nothing the second time.
  void rehearse(int number, void *const *buffers, std::byte *workspace);

private:
  struct Sized {
    gpipe_routine routine;
    std::vector<gpipe_operand> operands;
    Routine prepared;
    /// If it `canStartSum`: the same without the addition.
    std::unique_ptr<Sized> starting;
  };

  const Sized &atSize(int number, gpipe_int rows);
  void prepareAllSizes(int number);
  size_t workspaceOf(int number) const;
  /// Calls `visit` with each call's routine and buffers.
  void forEachCall(const gpipe_loop &loop, void *const *buffers, std::byte *workspace,
                   const std::function<void(int, void *const *)> &visit);
  void makeCalls(const gpipe_loop &loop, void *const *buffers, gpipe_int live,
                 std::byte *workspace);
  void clearTotals(const gpipe_routine &routine, void *const *buffers);
  void runLoop(const gpipe_routine &routine, void *const *buffers, gpipe_int rows,
               std::byte *workspace);

  const gpipe_program &program;
  Device &device;
  CollectiveQueue &collectives;
  ExpertExchange &exchange;
  Prepare prepare;
  ExtentLadder ladder;
  bool isPreparedAhead;
  size_t workspaceLimit, mostWorkspace = SIZE_MAX;
  /// By routine, and then by rows.
  std::vector<std::map<gpipe_int, Sized>> sizes;
  std::set<int> rehearsed;
  /// The buffers of one call in a loop.
  std::vector<void *> places;
};

} // namespace gpipe::runtime
