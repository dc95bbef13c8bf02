// One rank on a GPU: a stream that computes, one each for inputs and outputs, and one for messages.

#pragma once

#include "core/Operands.h"
#include "cuda/HostRelay.h"
#include "cuda/Libraries.h"
#include "cuda/Transfers.h"

#include <array>

namespace gpipe::runtime::cuda {

class CudaDevice final : public Device {
public:
  /// The rank's GPU must be the thread's current one.
  CudaDevice(int rank, Platform &platform, Network &network, const PlatformOptions &options,
             std::function<void()> poll);

  std::string name() const override;
  Memory borrow(std::span<std::byte> memory) override;
  Routine prepare(const gpipe_routine &routine, int *badIndex) override;
  void joinGroup(gpipe_group group, int color, int position) override;
  Communicator *communicator() override { return transfers.communicator(); }
  void reserveTickets(size_t count) override { transfers.reserveTickets(count); }
  std::function<void()> record(std::function<void()> issue) override;
  void copyNow(const Copy &copy) override;
  bool disconnect() noexcept override;

  void perform(const Action &action) override;
  void copy(std::span<const Copy> copies) override;
  void prefetch(std::span<const Copy> copies) override;
  void copyWithCaller(std::span<const Copy> copies) override;
  void download(std::span<const Copy> copies) override;
  void holdForDownload() override;
  void zero(void *device, size_t bytes) override;
  void zeroAll(std::span<const std::span<std::byte>> ranges) override;
  void convert(void *to, gpipe_type toType, const void *from, gpipe_type fromType,
               size_t elements) override;
  void findNonFinite(std::span<const float> values, int *found) override;
  void sumSquares(std::span<const float *const> terms, size_t elements,
                  std::span<float> parts) override;
  void post(size_t ticket, const Message &message) override {
    transfers.post(ticket, message, currentAction);
  }
  void post(size_t ticket, gpipe_group group, std::span<const Call> calls) override;
  void wait(size_t ticket) override;
  void notify(std::function<void(Time)> reached) override {
    mark(currentAction, std::move(reached));
  }
  void advance() override;
  void synchronize() override;

private:
  /// The end of an action on the compute stream. The first that is not reached names a stall.
  struct Mark {
    Owned<cudaEvent_t> event;
    std::string_view action;
    std::function<void(Time)> reached;
  };

  Memory allocateMemory(size_t bytes) override;
  /// Call it before each routine.
  void limitQueue(size_t calls = 1);
  void mark(std::string_view action, std::function<void(Time)> reached = nullptr);
  /// Moves `markTime` on to a mark that has just been reached.
  void readClock(Mark &mark);
  /// Returns once all marks but the last `spared` are reached.
  void awaitMarks(size_t spared);

  int rank;
  Platform &platform;
  Network &network;
  std::function<void()> poll;
  Owned<cudaStream_t> compute = makeStream(/*urgent=*/false),
                      uploads = makeStream(/*urgent=*/false),
                      downloads = makeStream(/*urgent=*/false);
  Owned<cudaEvent_t> uploaded = makeEvent(), staged = makeEvent(), downloaded = makeEvent();
  Libraries libraries;
  Transfers transfers;
  std::array<std::optional<HostRelay>, GPIPE_GROUPS> relays;
  std::map<std::tuple<gpipe_type, gpipe_type, size_t>, Conversion> conversions;
  std::string_view currentAction;
  bool isCapturing = false;
  /// A ring. Its size bounds how far the host runs ahead.
  std::array<Mark, 64> marks;
  size_t marksMade = 0, marksReached = 0, marksBeforeDownload = 0, callsQueued = 0;
  /// What `copyWithCaller` has declared.
  std::vector<std::shared_ptr<void>> callersMemory;
  /// If work is timed, the latest mark that was reached, and when.
  Owned<cudaEvent_t> markEvent;
  Time markTime;
};

} // namespace gpipe::runtime::cuda
