// A fiber runs a block's threads one after another until one of them has to wait; the next thread
// then gets a fiber of its own. A kernel without barriers is thus a plain loop.

#include "emulator/Grid.h"

#include "emulator/Fiber.h"
#include "emulator/Machine.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <memory>
#include <numeric>

namespace gpipe::cuda {
constinit thread_local float4 dynamicShared[emulator::kMostSharedBytes / sizeof(float4)] = {};
} // namespace gpipe::cuda

namespace gpipe::emulator {

// What kernels know as threadIdx, blockIdx, blockDim and gridDim.
constinit thread_local uint3 threadIndex __asm__("gpipe_thread_index") = {};
constinit thread_local uint3 blockIndex __asm__("gpipe_block_index") = {};
constinit thread_local uint3 blockSize __asm__("gpipe_block_size") = {};
constinit thread_local uint3 gridSize __asm__("gpipe_grid_size") = {};

constinit thread_local BlockTime blockTime = {};

namespace {

constexpr unsigned kWarp = warpSize;
/// Not a power of two, so that the tops of the stacks fall into different sets of the cache.
constexpr size_t kStackBytes = (size_t{64} << 10U) + 320;
constexpr uint64_t kPoison = ~uint64_t{0};

struct WarpLane {
  Fiber *fiber;
  WarpOp op;
  unsigned mask, source;
  uint64_t given, taken;
};

struct Warp {
  std::array<WarpLane, kWarp> lanes;
  unsigned arrived;
};

unsigned sourceLane(WarpOp op, unsigned lane, unsigned operand, unsigned width) {
  unsigned first = lane & ~(width - 1), end = first + width;
  switch (op) {
  case WarpOp::Index:
    return first + (operand & (width - 1));
  case WarpOp::Up:
    return lane - first >= operand ? lane - operand : lane;
  case WarpOp::Down:
    return operand < end - lane ? lane + operand : lane;
  default:
    return (lane ^ operand) < end ? lane ^ operand : lane;
  }
}

uint3 unflatten(uint64_t index, uint3 size) {
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

template <typename T>
std::optional<size_t> offsetIn(const T &object, const void *address) {
  size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(&object);
  return offset < sizeof(T) ? std::optional(offset) : std::nullopt;
}

class BlockRunner {
public:
  void run(const Grid &launched) {
    grid = &launched;
    gridSize = grid->blocks;
    blockSize = grid->threads;
    threads = blockSize.x * blockSize.y * blockSize.z;
    for (unsigned thread = 0; thread < threads; ++thread)
      indices[thread] = unflatten(thread, blockSize);

    std::vector<uint64_t> order(uint64_t{gridSize.x} * gridSize.y * gridSize.z);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, currentGpu().random);
    for (uint64_t block : order) {
      blockIndex = unflatten(block, gridSize);
      runBlock();
    }
  }

  int meetInBlock(int line, bool vote) {
    if (atBarrier.empty()) {
      barrierLine = line;
      votes = 0;
    } else if (line != barrierLine) {
      abandonGrid("waits at the barrier of line ", line, ", and others at that of line ",
                  barrierLine);
    }
    votes += vote;
    if (atBarrier.size() + 1 < threads) {
      atBarrier.push_back(running);
      wait();
      return lastVotes;
    }
    ready.insert(ready.end(), atBarrier.begin(), atBarrier.end());
    atBarrier.clear();
    blockTime.blockBarrier = ++blockTime.now;
    return lastVotes = votes;
  }

  uint64_t meetInWarp(WarpOp op, unsigned mask, uint64_t bits, unsigned operand, unsigned width) {
    unsigned number = blockTime.thread % kWarp;
    if ((mask >> number & 1U) == 0 || width > kWarp || (width & (width - 1)) != 0)
      abandonGrid("is missing from its own mask, or gives a width that does not divide a warp");
    Warp &warp = warps[blockTime.thread / kWarp];
    WarpLane &lane = warp.lanes[number];
    lane = {running, op, mask, sourceLane(op, number, operand, width), bits};
    warp.arrived |= 1U << number;
    if ((warp.arrived & mask) != mask || !release(warp, lane))
      wait();
    return lane.taken;
  }

  void sleepAt(const PhasedBarrier *barrier) {
    sleepers.emplace(barrier, running);
    wait();
  }

  void wakeAt(const PhasedBarrier *barrier) {
    while (auto sleeper = sleepers.extract(barrier))
      ready.push_back(sleeper.mapped());
  }

  [[noreturn]] void leave(const std::string &deed) {
    fault = concat("thread ", blockTime.thread, " of ", describeBlock(), " ", deed);
    running->switchTo(scheduler);
    __builtin_unreachable();
  }

  std::span<std::byte> stacks() { return {stackMemory.get(), kMostThreads * kStackBytes}; }

private:
  void runBlock() {
    started = finished = 0;
    blockTime.blockStart = blockTime.blockBarrier = ++blockTime.now;
    running = nextFiber();
    blockTime.inKernel = true;
    scheduler.switchTo(*running);
    blockTime.inKernel = false;
    if (finished == threads)
      return;

    if (fault.empty())
      fault = concat("some threads of ", describeBlock(), " wait at a ",
                     std::ranges::any_of(warps, &Warp::arrived) ? "shuffle or vote" : "barrier",
                     " that others never reach");
    ready.clear();
    idle.clear();
    atBarrier.clear();
    sleepers.clear();
    warps = {};
    fibersInUse = 0;
    violation(std::exchange(fault, {}));
  }

  static std::string describeBlock() {
    return concat("block (", blockIndex.x, ", ", blockIndex.y, ", ", blockIndex.z, ")");
  }

  /// Completes the meeting that `last` has joined, unless some of its lanes wait in another.
  bool release(Warp &warp, const WarpLane &last) {
    unsigned ballot = 0;
    for (unsigned rest = last.mask; rest != 0; rest &= rest - 1) {
      const WarpLane &lane = warp.lanes[std::countr_zero(rest)];
      if (lane.mask != last.mask || lane.op != last.op)
        return false;
      ballot |= lane.given != 0 ? rest & -rest : 0;
    }
    for (unsigned rest = last.mask; rest != 0; rest &= rest - 1) {
      WarpLane &lane = warp.lanes[std::countr_zero(rest)];
      if (last.op == WarpOp::Ballot)
        lane.taken = ballot;
      else
        lane.taken = (last.mask >> lane.source & 1U) != 0 ? warp.lanes[lane.source].given : kPoison;
      if (&lane != &last)
        ready.push_back(lane.fiber);
    }
    warp.arrived &= ~last.mask;
    // CUDA promises no order of memory accesses around a shuffle or a vote.
    if (last.op == WarpOp::Sync)
      blockTime.warpBarriers[blockTime.thread / kWarp] = ++blockTime.now;
    return true;
  }

  void wait() {
    unsigned self = blockTime.thread;
    suspend();
    become(self);
  }

  void become(unsigned thread) {
    blockTime.thread = thread;
    threadIndex = indices[thread];
  }

  void suspend() {
    Fiber *self = running;
    running = nextFiber();
    self->switchTo(*running);
  }

  Fiber *nextFiber() {
    if (ready.empty() && started == threads)
      return &scheduler;
    std::vector<Fiber *> &pool = ready.empty() ? idle : ready;
    if (pool.empty()) {
      fibers[fibersInUse].start(stacks().subspan(fibersInUse * kStackBytes, kStackBytes),
                                runThreads);
      return &fibers[fibersInUse++];
    }
    Fiber *fiber = pool.back();
    pool.pop_back();
    return fiber;
  }

  [[noreturn]] static void runThreads();

  const Grid *grid = nullptr;
  unsigned threads = 0, started = 0, finished = 0;
  std::array<uint3, kMostThreads> indices{};
  std::array<Warp, kMostThreads / kWarp> warps{};
  std::vector<Fiber *> atBarrier;
  std::multimap<const PhasedBarrier *, Fiber *> sleepers;
  int barrierLine = 0, votes = 0, lastVotes = 0;
  std::string fault;

  std::unique_ptr<std::byte[]> stackMemory =
      std::make_unique_for_overwrite<std::byte[]>(kMostThreads * kStackBytes);
  std::array<Fiber, kMostThreads> fibers;
  size_t fibersInUse = 0;
  Fiber scheduler, *running = nullptr;
  std::vector<Fiber *> ready, idle;
};

/// A plain pointer, since a thread-local object is checked for construction at every use.
constinit thread_local BlockRunner *runner = nullptr;

BlockRunner &ensureRunner() {
  thread_local auto owner = std::make_unique<BlockRunner>();
  runner = owner.get();
  return *runner;
}

void BlockRunner::runThreads() {
  BlockRunner &self = *runner;
  while (true) {
    for (; self.started < self.threads; ++self.finished) {
      self.become(self.started++);
      self.grid->runThread(self.grid->entry, self.grid->arguments);
    }
    self.idle.push_back(self.running);
    self.suspend();
  }
}

} // namespace

void runGrid(const Grid &grid) { ensureRunner().run(grid); }

void leaveGrid(const std::string &deed) { runner->leave(deed); }

std::span<const std::byte> threadStacks() { return ensureRunner().stacks(); }

bool isBuiltInVariable(const void *address) {
  return offsetIn(threadIndex, address) || offsetIn(blockIndex, address) ||
         offsetIn(blockSize, address) || offsetIn(gridSize, address);
}

std::optional<size_t> offsetInDynamicShared(const void *address) {
  return offsetIn(cuda::dynamicShared, address);
}

int meetInBlock(int line, bool vote) noexcept { return runner->meetInBlock(line, vote); }

void PhasedBarrier::start(int arrivals) noexcept {
  expected = pending = static_cast<int16_t>(arrivals);
  phase = 0;
}

void PhasedBarrier::arrive() noexcept {
  if (--pending > 0)
    return;
  pending = expected;
  phase ^= 1;
  runner->wakeAt(this);
}

void PhasedBarrier::await(int parity) noexcept { // NOLINT(readability-make-member-function-const)
  while (phase == parity)
    runner->sleepAt(this);
  // Which threads it orders is not followed, so it counts for all.
  blockTime.blockBarrier = ++blockTime.now;
}

uint64_t meetInWarp(WarpOp op, unsigned mask, uint64_t bits, unsigned operand, int width) noexcept {
  return runner->meetInWarp(op, mask, bits, operand, width);
}

} // namespace gpipe::emulator
