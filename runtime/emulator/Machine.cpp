#include "emulator/Machine.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

namespace gpipe::emulator {
namespace {

constexpr std::align_val_t kAlignment{256};

int64_t setting(const char *name, int64_t fallback) {
  const char *text = std::getenv(name);
  if (!text)
    return fallback;
  char *end = nullptr;
  int64_t value = std::strtoll(text, &end, 10);
  if (end == text || *end != '\0' || value < 0)
    throw Error(name, " must be a whole number, not ", quote(text));
  return value;
}

struct Allocation {
  size_t bytes;
  int device;
};

std::mutex machineMutex;
std::map<const std::byte *, Allocation> allocations;
std::map<int, Gpu> gpus;

/// The device whose allocation holds all of the bytes.
std::optional<int> ownerOf(const void *memory, size_t bytes) {
  const auto *start = static_cast<const std::byte *>(memory);
  std::scoped_lock lock(machineMutex);
  auto after = allocations.upper_bound(start);
  if (after == allocations.begin())
    return std::nullopt;
  const auto &[base, allocation] = *std::prev(after);
  return start + bytes <= base + allocation.bytes ? std::optional(allocation.device) : std::nullopt;
}

} // namespace

bool Gpu::isBusy() const {
  return std::ranges::any_of(streams, [](cudaStream_t stream) { return !stream->work.empty(); });
}

bool Gpu::drain(cudaStream_t stream) {
  // A stream runs as far ahead as it can, which is when a missing wait shows.
  for (bool moved = true; moved && !stream->work.empty();) {
    moved = false;
    std::ranges::shuffle(streams, random);
    for (cudaStream_t next : streams)
      for (; !next->work.empty() && next->work.front()(); moved = true)
        next->work.pop_front();
  }
  return stream->work.empty();
}

int gpuCount() { return static_cast<int>(setting("GPIPE_EMULATOR_GPUS", 64)); }

int &currentDevice() {
  thread_local int device = 0;
  return device;
}

int &openGroups() {
  thread_local int depth = 0;
  return depth;
}

Gpu &currentGpu() {
  std::scoped_lock lock(machineMutex);
  auto [entry, isNew] = gpus.try_emplace(currentDevice());
  if (isNew)
    entry->second.random.seed(setting("GPIPE_EMULATOR_SEED", 0) * 1000 + currentDevice());
  return entry->second;
}

void enqueueWaiting(cudaStream_t stream, std::function<bool()> work) {
  if (!stream)
    violation("work is on the default stream, which waits for all others");
  if (stream->device != currentDevice())
    violation("a stream of GPU ", stream->device, " is used while GPU ", currentDevice(),
              " is current");
  if (openGroups() > 0)
    violation("a stream is used inside an open NCCL group, whose work is not on it yet");
  stream->work.push_back(std::move(work));
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
  enqueueWaiting(stream, [work = std::move(work)] {
    work();
    return true;
  });
}

void *allocate(size_t bytes, int device) {
  if (currentGpu().isBusy())
    violation("memory is allocated while the GPU is busy, which can wait for a peer for ever");
  auto *memory = static_cast<std::byte *>(::operator new(bytes, kAlignment, std::nothrow));
  if (!memory)
    return nullptr;
  std::memset(memory, 0xff, bytes);
  std::scoped_lock lock(machineMutex);
  allocations[memory] = {bytes, device};
  return memory;
}

void release(void *memory) {
  std::scoped_lock lock(machineMutex);
  allocations.erase(static_cast<const std::byte *>(memory));
  ::operator delete(memory, kAlignment);
}

bool isPinned(const void *memory) { return ownerOf(memory, 0) == kPinned; }

void checkOnDevice(const void *memory, size_t bytes, const char *what) {
  if (bytes > 0 && ownerOf(memory, bytes) != currentDevice())
    violation(what, " of ", bytes, " bytes is not within an allocation of GPU ", currentDevice());
}

} // namespace gpipe::emulator
