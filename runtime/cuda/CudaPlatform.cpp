// The CUDA target: a GPU for each rank, with one stream that computes and one that communicates.

#include "cuda/Check.h"
#include "cuda/Communicator.h"
#include "cuda/Routines.h"
#include "gpipe/launch.h"

#include <optional>
#include <vector>

namespace gpipe::runtime {
namespace cuda {
namespace {

/// Never the default stream, which waits for all others.
Owned<cudaStream_t> makeStream(bool urgent) {
  int lowest = 0, highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
  return own(cudaStreamCreateWithPriority, cudaStreamDestroy, cudaStreamNonBlocking,
             urgent ? highest : lowest);
}

Owned<cudaEvent_t> makeEvent() {
  return own(cudaEventCreateWithFlags, cudaEventDestroy, cudaEventDisableTiming);
}

/// `extras` point at the parameters that follow the buffers.
Routine prepareLaunch(const gpipe::cuda::Kernel &kernel, cudaStream_t stream,
                      const std::vector<void *> &extras = {}) {
  std::vector<void *> arguments(kernel.buffers);
  arguments.insert(arguments.end(), extras.begin(), extras.end());
  return {[=](void *const *buffers, std::byte *) mutable {
    for (int i = 0; i < kernel.buffers; ++i)
      arguments[i] = static_cast<void *>(const_cast<void **>(&buffers[i]));
    check(
        cudaLaunchKernel(kernel.entry, kernel.blocks, kernel.threads, arguments.data(), 0, stream));
  }};
}

// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes through it.
Routine prepareWrittenKernel(const gpipe_routine &routine, cudaStream_t stream, int *badIndex) {
  constexpr gpipe_int kThreads = 256, kMostBlocks = 65536;
  WrittenKernel kernel = findWrittenKernel(routine);
  auto blocks =
      static_cast<unsigned>(std::min((kernel.elements + kThreads - 1) / kThreads, kMostBlocks));
  auto flag = std::make_shared<int *>(badIndex);
  // The members of the routine's union all start at one address.
  Routine launch =
      prepareLaunch({kernel.entry, kernel.buffers, blocks, kThreads}, stream,
                    {const_cast<gpipe_window *>(&routine.window), static_cast<void *>(flag.get())});
  return {[&routine, stream, launch, flag](void *const *buffers, std::byte *workspace) {
    const gpipe_lookup &lookup = routine.lookup;
    if (routine.function == GPIPE_SCATTER_ADD && !lookup.accumulate)
      check(cudaMemsetAsync(buffers[2], 0,
                            lookup.outer * lookup.entries * lookup.inner * sizeof(float), stream));
    launch.run(buffers, workspace);
  }};
}

class CudaDevice final : public Device {
public:
  CudaDevice(int rank, int ranks, ncclUniqueId id, const std::atomic<bool> &aborted)
      : rank(rank), aborted(aborted), watchdog(rank, aborted) {
    if (ranks > 1)
      communicator.emplace(id, rank, ranks, watchdog);
  }

  Memory allocate(size_t bytes) override {
    void *memory = nullptr;
    cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation)
      throw Error("GPU ", rank, " cannot spare ", bytes,
                  " bytes; compile with more --stages or --micro-batches");
    check(status);
    return {static_cast<std::byte *>(memory), cudaFree};
  }

  Routine prepare(const gpipe_routine &routine, int *badIndex) override {
    switch (routine.function) {
    case GPIPE_KERNEL:
      return prepareLaunch(gpipe::cuda::generatedKernel(routine.kernel), compute.get());
    case GPIPE_MATMUL:
      if (!blas)
        blas = own(cublasLtCreate, cublasLtDestroy);
      return prepareMatmul(blas.get(), compute.get(), routine.matmul);
    case GPIPE_CONV:
    case GPIPE_CONV_INPUT_GRAD:
    case GPIPE_CONV_FILTER_GRAD:
      if (!dnn) {
        dnn = own(cudnnCreate, cudnnDestroy);
        check(cudnnSetStream(dnn.get(), compute.get()));
      }
      return prepareConvolution(dnn.get(), routine.function, routine.window);
    default:
      return prepareWrittenKernel(routine, compute.get(), badIndex);
    }
  }

  void reserveTickets(size_t count) override {
    while (completions.size() < count)
      completions.push_back(makeEvent());
  }

  // Kernels load, and NCCL connects a pair of ranks, on first use.
  bool needsRehearsal() const override { return true; }

  void disconnect() noexcept override {
    try {
      if (communicator && !aborted && isIdle(transfers.get()))
        communicator->close();
    } catch (...) {
      communicator.reset(); // This aborts it, which is all that is left to do.
    }
    communicator.reset();
  }

  void upload(void *device, const void *host, size_t bytes) override {
    check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, compute.get()));
  }
  void download(void *host, const void *device, size_t bytes) override {
    check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, compute.get()));
  }
  void zero(void *device, size_t bytes) override {
    check(cudaMemsetAsync(device, 0, bytes, compute.get()));
  }

  void post(size_t ticket, const Message &message) override {
    // A send needs its data written. A receive needs its buffer's last reader to be done.
    check(cudaEventRecord(computed.get(), compute.get()));
    check(cudaStreamWaitEvent(transfers.get(), computed.get(), cudaEventWaitDefault));
    communicator.value().enqueue(message, transfers.get());
    check(cudaEventRecord(completions[ticket].get(), transfers.get()));
  }

  void wait(size_t ticket) override {
    check(cudaStreamWaitEvent(compute.get(), completions[ticket].get(), cudaEventWaitDefault));
  }

  /// Every message has a wait, so the compute stream is the last to finish.
  void synchronize() override {
    watchdog.waitUntil("its GPU to finish", [this] {
      if (communicator)
        communicator->poll();
      return isIdle(compute.get());
    });
  }

private:
  static bool isIdle(cudaStream_t stream) {
    cudaError_t status = cudaStreamQuery(stream);
    if (status != cudaErrorNotReady)
      check(status);
    return status == cudaSuccess;
  }

  int rank;
  const std::atomic<bool> &aborted;
  Watchdog watchdog;
  Owned<cudaStream_t> compute = makeStream(/*urgent=*/false),
                      transfers = makeStream(/*urgent=*/true);
  Owned<cudaEvent_t> computed = makeEvent();
  std::vector<Owned<cudaEvent_t>> completions;
  Owned<cublasLtHandle_t> blas;
  Owned<cudnnHandle_t> dnn;
  std::optional<Communicator> communicator;
};

int countGpus() {
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver)
    throw Error("this program needs an NVIDIA GPU, and this host has no driver for CUDA ",
                CUDART_VERSION / 1000, "; install one, or compile the model with --target cpu");
  if (status == cudaErrorNoDevice)
    throw Error("this program needs an NVIDIA GPU, and the driver finds none; compile the model "
                "with --target cpu");
  check(status);
  return count;
}

class CudaPlatform final : public Platform {
public:
  explicit CudaPlatform(int ranks) : ranks(ranks) {
    if (int gpus = countGpus(); gpus < ranks)
      throw Error("this program has ", ranks,
                  " stages and needs a GPU for each, but this host has ", gpus,
                  "; compile the model with --stages ", gpus);
    if (ranks > 1)
      id = makeCommunicatorId();
  }

  std::unique_ptr<Device> openDevice(int rank) override {
    check(cudaSetDevice(rank));
    return std::make_unique<CudaDevice>(rank, ranks, id, aborted);
  }

  Memory allocateHost(size_t bytes) override {
    void *memory = nullptr;
    check(cudaHostAlloc(&memory, std::max<size_t>(bytes, 1),
                        cudaHostAllocPortable | cudaHostAllocMapped));
    return {static_cast<std::byte *>(memory), cudaFreeHost};
  }

  void abort() override { aborted = true; }

private:
  int ranks;
  ncclUniqueId id{};
  std::atomic<bool> aborted = false;
};

} // namespace
} // namespace cuda

std::unique_ptr<Platform> openPlatform(int ranks, int) {
  return std::make_unique<cuda::CudaPlatform>(ranks);
}

} // namespace gpipe::runtime
