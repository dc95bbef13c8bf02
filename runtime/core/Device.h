// All that the runtime's core knows of a target.

#pragma once

#include "comm/Communicator.h"
#include "core/Feed.h"
#include "core/Program.h"
#include "gpipe/contract/NcclBuffers.h"
#include "gpipe/program.h"

#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace gpipe::runtime {

/// Device memory, or host memory that devices can reach.
using Memory = std::shared_ptr<std::byte>;

using Time = std::chrono::steady_clock::time_point;

struct Interval {
  Time start, end;

  double microseconds() const {
    return std::chrono::duration<double, std::micro>(end - start).count();
  }
};

/// A kernel or library call, with all planning done.
struct Routine {
  std::function<void(void *const *buffers, std::byte *workspace)> run;
  size_t workspaceBytes = 0;
  /// For a routine that has several ways to run, the one that it took.
  std::string method;
  /// How many calls into a library one run makes.
  size_t calls = 1;
};

/// How to run, as far as a target has the choice.
struct PlatformOptions {
  /// CPU threads a rank. With 0, ranks share the host's cores evenly.
  int threads = 0;
  /// Whether to replay fragments as CUDA graphs.
  bool graphs = true;
  /// Whether to time the libraries' algorithms and take the fastest, whose bits may then differ
  /// from run to run.
  bool autotune = false;
  /// The most workspace that one library call may ask for. A device uses each routine's own reserve
  /// instead, unless this `overridesPlan`.
  size_t workspaceLimit = size_t{256} << 20U;
  bool overridesPlan = false;
  /// Whether `Device::notify` must tell the time.
  bool timesWork = false;
  /// Whether each routine is timed, so that none may be recorded, or shared with another rank.
  bool timesRoutines = false;
  /// The most channels that NCCL may open to a peer, for messages.
  int channels = kMostChannels;
};

/// One rank's end of a transfer, for one micro-batch. Between two ranks, the k-th send in one
/// direction feeds the k-th receive.
struct Message {
  bool sends;
  int peer;
  std::span<const std::span<std::byte>> buffers;
  /// The same at both ends, and unlike that of any other message of the step in that direction.
  gpipe_int identity;

  std::vector<Call> calls() const {
    std::vector<Call> group;
    for (std::span<std::byte> buffer : buffers)
      group.push_back(
          sends ? Call::send(buffer.data(), buffer.size(), DataType::U8, peer, identity)
                : Call::receive(buffer.data(), buffer.size(), DataType::U8, peer, identity));
    return group;
  }
};

/// A run of a fragment, or the post of a message, or the wait for one.
struct Action {
  /// For profilers and errors, as in "receive from rank 1 of micro-batch 3".
  std::string name;
  std::function<void()> issue;
  bool isUpdate = false;
};

/// One rank's device, used from one thread. Work is ordered but may be asynchronous.
class Device {
public:
  virtual ~Device() = default;

  /// The maker's name for it.
  virtual std::string name() const = 0;
  /// The sum of all that `allocate` was asked for.
  size_t allocatedBytes() const { return allocated; }

  // These may wait for the whole device, so they are not for use inside a step.

  Memory allocate(size_t bytes) {
    allocated += bytes;
    return allocateMemory(bytes);
  }
  /// Lets the device use memory that the caller has allocated on it, while the result lives.
  virtual Memory borrow(std::span<std::byte> memory) { return {Memory(), memory.data()}; }
  /// Says that these bytes will be written before they are next read.
  virtual void discard(std::span<std::byte> memory) {}
  /// A lookup sets `badIndex`, which is in host memory, when it meets an index out of range.
  virtual Routine prepare(const gpipe_routine &routine, int *badIndex) = 0;
  /// All ranks call this at once. Those of one color, by their positions, are the members of the
  /// collectives that they `post` in `group`.
  virtual void joinGroup(gpipe_group group, int color, int position) = 0;
  /// Among all ranks, for this device's memory. Null where ranks share a GPU.
  virtual Communicator *communicator() = 0;
  /// Makes room for messages with tickets below `count`.
  virtual void reserveTickets(size_t count) = 0;
  /// Returns the cheapest way to repeat `issue`, which runs routines and copies, and always with
  /// the same addresses.
  virtual std::function<void()> record(std::function<void()> issue) = 0;
  /// Takes any memory, and returns once the copy is complete.
  virtual void copyNow(const Copy &copy) = 0;
  /// Ends this rank's part in messages, finished or not. Returns whether the device came to rest.
  /// Until all have, freeing memory is unsafe, or would wait for ever.
  virtual bool disconnect() noexcept = 0;

  // Inside a step, host memory must come from `Platform::allocateHost`.

  /// `action` must last until the next `synchronize`.
  virtual void perform(const Action &action) = 0;
  /// The copies may run in any order.
  virtual void copy(std::span<const Copy> copies) = 0;
  /// Like `copy`, but overlaps the work so far, which must not touch the destinations.
  virtual void prefetch(std::span<const Copy> copies) = 0;
  /// Like `copy`, but one end of each is the caller's memory, on any GPU.
  virtual void copyWithCaller(std::span<const Copy> copies) { copy(copies); }
  /// Waits for the download before, and starts these copies to the host after the work so far.
  /// Later work runs beside them.
  virtual void download(std::span<const Copy> copies) { copy(copies); }
  /// Holds back later work until the latest download is complete. In a recording, that is the
  /// latest at each replay.
  virtual void holdForDownload() {}
  virtual void zero(void *device, size_t bytes) = 0;
  virtual void zeroAll(std::span<const std::span<std::byte>> ranges) {
    for (std::span<std::byte> range : ranges)
      zero(range.data(), range.size());
  }
  /// Between float32 and a 16-bit float. The first call for a size may wait for the whole device.
  virtual void convert(void *to, gpipe_type toType, const void *from, gpipe_type fromType,
                       size_t elements) = 0;
  /// Sets `found`, which is in host memory, if a value is infinite or NaN. The values start and end
  /// at multiples of 16 bytes.
  virtual void findNonFinite(std::span<const float> values, int *found) = 0;
  /// Cuts the sum of the arrays `terms` into even ranges, one for each of `parts`, and writes each
  /// range's sum of squares there. Both spans are in host memory.
  virtual void sumSquares(std::span<const float *const> terms, size_t elements,
                          std::span<float> parts) = 0;
  /// Starts a message after the work so far, without holding back later work.
  virtual void post(size_t ticket, const Message &message) = 0;
  /// Likewise starts calls among the members of a group. They must last until the wait.
  virtual void post(size_t ticket, gpipe_group group, std::span<const Call> calls) = 0;
  /// The same for one that a pass launches, and so all of the group at about one time. It may be
  /// complete when this returns.
  virtual void launch(size_t ticket, gpipe_group group, std::span<const Call> calls) {
    post(ticket, group, calls);
  }
  /// Holds back later work until what was posted is complete.
  virtual void wait(size_t ticket) = 0;
  /// Calls `reached` with the time at which the work so far was complete: on this thread, in order,
  /// and at the latest in the next `synchronize`. It must not use the device.
  virtual void notify(std::function<void(Time)> reached) = 0;
  /// Returns once the oldest action or notification that is outstanding is complete.
  virtual void advance() = 0;
  /// Returns once all work is complete, except for a download and messages that have had no `wait`.
  virtual void synchronize() = 0;

private:
  virtual Memory allocateMemory(size_t bytes) = 0;

  size_t allocated = 0;
};

class Platform {
public:
  virtual ~Platform() = default;

  /// Whether the devices are the host itself: they use its memory, and work as they are called.
  virtual bool isHost() const = 0;
  /// The threads that compute for each rank, on the host.
  virtual int threads() const { return 0; }
  /// The number of a rank's GPU, or -1.
  virtual int gpuOf(int rank) const { return -1; }
  /// All ranks call this at once, each on its own thread or in its own process. The device calls
  /// `poll`, which may throw, while it waits for its own work.
  virtual std::unique_ptr<Device> openDevice(int rank, std::function<void()> poll) = 0;
  /// Devices can read and write this memory in place.
  virtual Memory allocateHost(size_t bytes) = 0;
  /// For a rank whose own work has ended. It counts `working` down. If it `stays`, it may help the
  /// others until that is 0.
  virtual void finishWork(std::atomic<size_t> &working, bool stays) {}
  /// Makes every present and future wait throw `Aborted`. Any thread may call it. Between
  /// processes, `Processes::fail` does that.
  virtual void abort() = 0;
};

/// Each target's library defines this. Under a launcher, all processes call it.
std::unique_ptr<Platform> openPlatform(int ranks, const PlatformOptions &options);
/// Likewise this: a copy between the host and the caller's memory on a GPU, complete on return.
void copyWithGpu(const Copy &copy);
/// With as many channels as the plan has left memory for.
std::unique_ptr<Platform> openPlatform(const Pipelines &pipelines, PlatformOptions options);

} // namespace gpipe::runtime
