// A fiber runs a block's threads one after another until one of them has to wait; the next thread
// then gets a fiber of its own. A kernel without barriers is thus a plain loop.

#include "emulator/Grid.h"

#include "emulator/Machine.h"

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <ucontext.h>

namespace gpipe::emulator {
namespace {

constexpr unsigned kWarp = 32, kWholeWarp = 0xffffffff;
constexpr size_t kStackBytes = size_t{64} << 10U;

struct Fiber {
  ucontext_t context{};
  std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
};

struct Barrier {
  std::vector<Fiber *> waiting;
};

struct Warp {
  Barrier barrier;
  /// Shuffles alternate between two rows, so that a fast lane cannot overwrite what a slow one
  /// has yet to read.
  std::array<std::array<uint64_t, kWarp>, 2> values{};
  unsigned shuffles = 0;
};

class BlockRunner {
public:
  void run(const BoundKernel &bound) {
    kernel = &bound;
    threads = blockDim.x * blockDim.y * blockDim.z;
    started = finished = 0;
    warps.resize((threads + kWarp - 1) / kWarp);
    while (!ready.empty() || started < threads) {
      if (ready.empty())
        ready.push_back(takeIdleFiber());
      running = ready.back();
      ready.pop_back();
      swapcontext(&scheduler, &running->context);
    }
    if (finished == threads && !badMask)
      return;
    bool partial = badMask;
    *this = {};
    violation(partial
                  ? "a shuffle does not name its whole warp"
                  : "some threads of a block wait at a barrier or shuffle that others never reach");
  }

  void waitForBlock() { arrive(block, threads); }

  uint64_t exchange(unsigned mask, uint64_t bits, int laneDifference) {
    badMask |= mask != kWholeWarp; // An exception could not leave the fiber.
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    Warp &warp = warps[thread / kWarp];
    auto &row = warp.values[warp.shuffles % 2];
    row[thread % kWarp] = bits;
    if (warp.barrier.waiting.size() == kWarp - 1)
      ++warp.shuffles;
    arrive(warp.barrier, kWarp);
    return row[(thread ^ static_cast<unsigned>(laneDifference)) % kWarp];
  }

  static BlockRunner &current() {
    thread_local BlockRunner runner;
    return runner;
  }

private:
  void arrive(Barrier &barrier, unsigned expected) {
    if (barrier.waiting.size() + 1 == expected) {
      ready.insert(ready.end(), barrier.waiting.begin(), barrier.waiting.end());
      barrier.waiting.clear();
      return;
    }
    uint3 self = threadIdx;
    barrier.waiting.push_back(running);
    suspend();
    threadIdx = self;
  }

  /// Switches straight to another fiber where one is ready, since a switch is a system call.
  void suspend() {
    Fiber *self = running;
    if (ready.empty()) {
      swapcontext(&self->context, &scheduler);
      return;
    }
    running = ready.back();
    ready.pop_back();
    swapcontext(&self->context, &running->context);
  }

  [[noreturn]] static void runThreads() {
    BlockRunner &self = current();
    while (true) {
      for (; self.started < self.threads; ++self.finished) {
        unsigned thread = self.started++;
        threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                     thread / blockDim.x / blockDim.y};
        self.kernel->runThread();
      }
      self.idle.push_back(self.running);
      self.suspend();
    }
  }

  Fiber *takeIdleFiber() {
    if (!idle.empty()) {
      Fiber *fiber = idle.back();
      idle.pop_back();
      return fiber;
    }
    Fiber *fiber = fibers.emplace_back(std::make_unique<Fiber>()).get();
    prepare(*fiber);
    return fiber;
  }

  [[gnu::noinline]] static void prepare(Fiber &fiber) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
    makecontext(&fiber.context, runThreads, 0);
  }

  const BoundKernel *kernel = nullptr;
  unsigned threads = 0, started = 0, finished = 0;
  bool badMask = false;
  Barrier block;
  std::vector<Warp> warps;
  ucontext_t scheduler{};
  std::vector<std::unique_ptr<Fiber>> fibers;
  std::vector<Fiber *> ready, idle;
  Fiber *running = nullptr;
};

std::mutex registryMutex;
std::map<const void *, std::function<BoundKernel(void **)>> registry;

} // namespace

void registerKernel(const void *entry, std::function<BoundKernel(void **)> bind) {
  std::scoped_lock lock(registryMutex);
  registry.try_emplace(entry, std::move(bind));
}

BoundKernel bindKernel(const void *entry, void **arguments) {
  std::scoped_lock lock(registryMutex);
  auto found = registry.find(entry);
  if (found == registry.end())
    violation("a launch names something that is not a kernel");
  return found->second(arguments);
}

void waitForBlock() { BlockRunner::current().waitForBlock(); }

uint64_t exchangeInWarp(unsigned mask, uint64_t bits, int laneDifference) {
  return BlockRunner::current().exchange(mask, bits, laneDifference);
}

void runGrid(const BoundKernel &kernel, uint3 grid, uint3 block) {
  gridDim = grid;
  blockDim = block;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
        BlockRunner::current().run(kernel);
}

} // namespace gpipe::emulator
