#include "cuda/CudaDevice.h"

#include "cuda/Annotations.h"
#include "cuda/StepKernels.h"
#include "cuda/routines/Routines.h"

#include <thread>
#include <utility>

namespace gpipe::runtime::cuda {
namespace {

/// A GPU's queue holds about a thousand launches. Once it is full behind a stalled message, the
/// next launch blocks where no watchdog polls.
constexpr size_t kMostCallsQueued = 128;

/// Calls a function when it goes out of scope.
template <typename Function>
struct Finally {
  Function function;

  ~Finally() { function(); }
};

} // namespace

CudaDevice::CudaDevice(int rank, Platform &platform, Network &network,
                       const PlatformOptions &options, std::function<void()> poll)
    : rank(rank), platform(platform), network(network), poll(std::move(poll)),
      libraries(compute.get(), options), transfers(rank, network, compute.get()) {
  libraries.options.graphs &= !options.timesRoutines;
  for (Mark &mark : marks)
    mark.event = makeEvent(options.timesWork);
  check(cudaEventRecord(downloaded.get(), downloads.get()));
}

std::string CudaDevice::name() const {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, network.gpuOf(rank)));
  return properties.name;
}

Memory CudaDevice::allocateMemory(size_t bytes) {
  void *memory = nullptr;
  cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation)
    throw Error("GPU ", network.gpuOf(rank), " cannot spare ", bytes, " bytes for rank ", rank,
                "; compile with more --micro-batches",
                network.gpus > network.ranks ? " or --stages" : "");
  check(status);
  return {static_cast<std::byte *>(memory), cudaFree};
}

Memory CudaDevice::borrow(std::span<std::byte> memory) {
  return {declareBorrowed(memory.data(), static_cast<gpipe_int>(memory.size())), memory.data()};
}

Routine CudaDevice::prepare(const gpipe_routine &routine, int *badIndex) {
  std::unique_lock turn(network.tuning, std::defer_lock);
  if (libraries.options.autotune && network.sharesGpus)
    turn.lock();
  if (!libraries.options.overridesPlan)
    libraries.options.workspaceLimit = routine.workspace_bytes;
  Routine prepared = prepareRoutine(libraries, routine, badIndex);
  auto workspaceBytes = static_cast<gpipe_int>(prepared.workspaceBytes);
  prepared.run = [this, &routine, workspaceBytes, calls = prepared.calls,
                  run = std::move(prepared.run)](void *const *buffers, std::byte *workspace) {
    limitQueue(calls);
    declareBuffers(&routine, buffers, workspace, workspaceBytes);
    Finally lift{[] { declareBuffers(nullptr, nullptr, nullptr, 0); }};
    run(buffers, workspace);
  };
  return prepared;
}

void CudaDevice::joinGroup(gpipe_group group, int color, int position) {
  if (transfers.communicator())
    transfers.joinGroup(group, color, position);
  else
    relays[group].emplace(network.hosts[rank]->split(color, position), platform);
}

std::function<void()> CudaDevice::record(std::function<void()> issue) {
  if (!libraries.options.graphs)
    return issue;
  Owned<cudaGraphExec_t> executable = captureGraph(compute.get(), [&] {
    isCapturing = true;
    Finally end{[this] { isCapturing = false; }};
    issue();
  });
  check(cudaGraphUpload(executable.get(), compute.get())); // Or else its first launch would.
  synchronize();
  return [this, executable] { check(cudaGraphLaunch(executable.get(), compute.get())); };
}

void CudaDevice::copyNow(const Copy &copy) {
  check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, compute.get()));
  synchronize();
}

bool CudaDevice::disconnect() noexcept {
  using namespace std::chrono_literals;
  transfers.disconnect();
  auto deadline = std::chrono::steady_clock::now() + 500ms;
  // Any other error means that the GPU has dropped its work.
  while (cudaStreamQuery(compute.get()) == cudaErrorNotReady ||
         cudaStreamQuery(downloads.get()) == cudaErrorNotReady || transfers.isBusy()) {
    if (std::chrono::steady_clock::now() > deadline)
      return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

void CudaDevice::perform(const Action &action) {
  pushRange(action.name.c_str());
  Finally pop{popRange};
  currentAction = action.name;
  inAction(rank, action.name, [&] {
    action.issue();
    mark(action.name);
  });
}

void CudaDevice::copy(std::span<const Copy> copies) { check(enqueueCopies(copies, compute.get())); }

void CudaDevice::prefetch(std::span<const Copy> copies) {
  if (copies.empty())
    return;
  for (const Copy &copy : copies)
    check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyHostToDevice, uploads.get()));
  check(cudaEventRecord(uploaded.get(), uploads.get()));
  waitFor(compute.get(), uploaded.get());
}

void CudaDevice::copyWithCaller(std::span<const Copy> copies) {
  for (const Copy &copy : copies) {
    limitQueue();
    for (const void *end : {static_cast<const void *>(copy.to), copy.from})
      callersMemory.push_back(declareBorrowed(end, static_cast<gpipe_int>(copy.bytes)));
    check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, compute.get()));
  }
}

void CudaDevice::download(std::span<const Copy> copies) {
  // The download before follows the marks up to then. Awaiting those names any stall.
  awaitMarks(marksMade - std::max(marksBeforeDownload, marksReached));
  network.watchdog.waitUntil(rank, "download of its outputs", [this] {
    poll();
    transfers.poll();
    return isComplete(cudaEventQuery(downloaded.get()));
  });
  if (copies.empty())
    return;
  marksBeforeDownload = marksMade;
  check(cudaEventRecord(staged.get(), compute.get()));
  waitFor(downloads.get(), staged.get());
  for (const Copy &copy : copies)
    check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDeviceToHost, downloads.get()));
  check(cudaEventRecord(downloaded.get(), downloads.get()));
}

void CudaDevice::holdForDownload() {
  check(cudaStreamWaitEvent(compute.get(), downloaded.get(),
                            isCapturing ? cudaEventWaitExternal : cudaEventWaitDefault));
}

void CudaDevice::zeroAll(std::span<const std::span<std::byte>> ranges) {
  std::vector<Copy> fills;
  for (std::span<std::byte> range : ranges)
    fills.push_back({range.data(), nullptr, range.size()});
  check(enqueueCopies(fills, compute.get()));
}

void CudaDevice::zero(void *device, size_t bytes) {
  if (bytes > 0)
    check(cudaMemsetAsync(device, 0, bytes, compute.get()));
}

void CudaDevice::convert(void *to, gpipe_type toType, const void *from, gpipe_type fromType,
                         size_t elements) {
  Conversion &conversion = conversions[{toType, fromType, elements}];
  if (!conversion) {
    if (!isCapturing)
      synchronize(); // Loading a kernel may wait for a collective, with no time limit.
    conversion =
        prepareConversion(compute.get(), fromType, toType, static_cast<gpipe_int>(elements));
  }
  limitQueue();
  conversion(from, to);
}

void CudaDevice::findNonFinite(std::span<const float> values, int *found) {
  check(enqueueFindNonFinite(values, found, compute.get()));
}

void CudaDevice::sumSquares(std::span<const float *const> terms, size_t elements,
                            std::span<float> parts) {
  limitQueue();
  check(enqueueSumSquares(terms, elements, parts, compute.get()));
}

void CudaDevice::post(size_t ticket, gpipe_group group, std::span<const Call> calls) {
  limitQueue();
  if (relays[group])
    relays[group]->post(ticket, calls);
  else
    transfers.post(ticket, group, calls, currentAction);
}

void CudaDevice::wait(size_t ticket) {
  if (std::ranges::none_of(relays,
                           [&](auto &relay) { return relay && relay->wait(ticket, *this); }))
    transfers.wait(ticket, currentAction);
}

void CudaDevice::limitQueue(size_t calls) {
  if (!transfers.canStall() || isCapturing)
    return;
  callsQueued += calls;
  if (callsQueued > kMostCallsQueued)
    awaitMarks(0);
}

void CudaDevice::synchronize() {
  mark("wait for its GPU");
  awaitMarks(0);
  callersMemory.clear();
}

void CudaDevice::mark(std::string_view action, std::function<void(Time)> reached) {
  if (marksMade - marksReached == marks.size())
    awaitMarks(marks.size() - 1);
  Mark &next = marks[marksMade++ % marks.size()];
  next.action = action;
  next.reached = std::move(reached);
  check(cudaEventRecord(next.event.get(), compute.get()));
}

void CudaDevice::advance() {
  if (marksReached == marksMade)
    return;
  Mark &oldest = marks[marksReached % marks.size()];
  network.watchdog.waitUntil(rank, oldest.action, [this, &oldest] {
    poll();
    transfers.poll();
    return isComplete(cudaEventQuery(oldest.event.get()));
  });
  ++marksReached;
  if (libraries.options.timesWork)
    readClock(oldest);
  if (oldest.reached)
    oldest.reached(markTime);
}

// CUDA gives only the time between two events, as a float, so each mark is timed from the one
// before. None was reached later than now, which ties the GPU's clock to the host's.
void CudaDevice::readClock(Mark &mark) {
  Time now = Time::clock::now();
  if (!markEvent) {
    markEvent = std::exchange(mark.event, makeEvent(/*timed=*/true));
    markTime = now;
    return;
  }
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, markEvent.get(), mark.event.get()));
  std::chrono::duration<double, std::milli> elapsed(milliseconds);
  markTime = std::min(markTime + std::chrono::round<Time::duration>(elapsed), now);
  std::swap(markEvent, mark.event);
}

void CudaDevice::awaitMarks(size_t spared) {
  while (marksReached + spared < marksMade)
    advance();
  if (spared == 0)
    callsQueued = 0;
}

} // namespace gpipe::runtime::cuda
