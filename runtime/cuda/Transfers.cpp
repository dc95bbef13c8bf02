#include "cuda/Transfers.h"

#include "comm/Forking.h"
#include "comm/Processes.h"
#include "comm/Texts.h"

namespace gpipe::runtime::cuda {

/// Without this, copies between the two GPUs pass through the host.
static void enablePeerAccess(int gpu, int peer) {
  int isPossible = 0;
  check(cudaDeviceCanAccessPeer(&isPossible, gpu, peer));
  if (!isPossible)
    return;
  int current = 0; // This thread may be rank 0 of another platform.
  check(cudaGetDevice(&current));
  check(cudaSetDevice(gpu));
  cudaError_t status = cudaDeviceEnablePeerAccess(peer, 0);
  check(cudaSetDevice(current));
  // Another platform in this process may have done it.
  if (status == cudaErrorPeerAccessAlreadyEnabled)
    cudaGetLastError();
  else
    check(status);
}

/// A launcher may show each process all of the host's GPUs, or only its own.
static int chooseGpu(Communicator &hosts, int gpus) {
  int gpu = Processes::current()->localRank() % gpus;
  if (int processes = Processes::current()->world().size();
      switchboardOfForks() && processes > gpus) {
    static std::once_flag once;
    std::call_once(once, [&] {
      letNcclShareGpus(hosts.rank());
      warn(concat(processes, " processes share ", gpus, gpus == 1 ? " GPU" : " GPUs",
                  ", so this run's times say nothing of a cluster's"));
    });
    return gpu;
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu));
  std::vector<std::string> all =
      gatherTexts(hosts, {properties.uuid.bytes, sizeof(properties.uuid)}, /*forAll=*/true);
  if (auto first = std::ranges::find(all, all[hosts.rank()]) - all.begin(); first < hosts.rank())
    throw Error("rank ", hosts.rank(), " would share a GPU with rank ", first,
                ", which NCCL forbids; start a process for each GPU, or try the job with "
                "--processes and no launcher");
  return gpu;
}

Network::Network(int ranks, int gpus, int channels)
    : ranks(ranks), gpus(gpus), channels(channels),
      sharesGpus(!Processes::current() && gpus < ranks), hosts(connectRanks(ranks)),
      watchdog(ranks), rendezvous(sharesGpus ? ranks : 0) {
  for (int gpu = 1; sharesGpus && gpu < gpus; ++gpu) {
    enablePeerAccess(gpu, gpu - 1);
    enablePeerAccess(gpu - 1, gpu);
  }
  for (const std::shared_ptr<Communicator> &own : hosts)
    if (own && Processes::current())
      ownGpu = chooseGpu(*own, gpus);
}

Transfers::Transfers(int rank, Network &network, cudaStream_t compute)
    : rank(rank), network(network), compute(compute) {
  if (!network.sharesGpus && network.ranks > 1)
    world = std::make_unique<NcclCommunicator>(
        network.hosts[rank], NcclCommunicator::Owner{rank, network.watchdog, stream},
        network.channels);
}

// A stream can wait only for an event that is already recorded. So without NCCL, the end that is
// posted second enqueues the copies, and nothing on a GPU ever waits for work that is yet to come.
void Transfers::post(size_t ticket, const Message &message, std::string_view action) {
  Posting &mine = postings[ticket];
  mine.message = message;
  mine.completion = nullptr;
  check(cudaEventRecord(mine.ready.get(), compute));
  if (world) {
    enqueue(mine, [&] { world->enqueue(message.calls(), action); });
  } else if (Posting *other = network.rendezvous.meet(rank, mine)) {
    enqueue(mine, [&] { copyBetween(mine, *other); });
    other->completion = mine.done.get();
  }
}

void Transfers::post(size_t ticket, gpipe_group group, std::span<const Call> calls,
                     std::string_view action) {
  check(cudaEventRecord(postings[ticket].ready.get(), compute));
  enqueue(postings[ticket], [&] { groups[group]->enqueue(calls, action); });
}

void Transfers::enqueue(Posting &posting, const std::function<void()> &issue) {
  waitFor(stream.get(), posting.ready.get());
  issue();
  check(cudaEventRecord(posting.done.get(), stream.get()));
  posting.completion = posting.done.get();
}

void Transfers::copyBetween(const Posting &mine, const Posting &other) {
  int source = network.gpuOf(mine.message.sends ? rank : mine.message.peer);
  int target = network.gpuOf(mine.message.sends ? mine.message.peer : rank);
  waitFor(stream.get(), other.ready.get());
  forEachCopy(mine.message, other.message, [&](const Copy &copy) {
    check(source == target
              ? cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDeviceToDevice,
                                stream.get())
              : cudaMemcpyPeerAsync(copy.to, target, copy.from, source, copy.bytes, stream.get()));
  });
}

void Transfers::wait(size_t ticket, std::string_view action) {
  const std::atomic<cudaEvent_t> &completion = postings[ticket].completion;
  network.watchdog.waitUntil(rank, action, [&] { return completion != nullptr; });
  waitFor(compute, completion);
}

std::array<NcclCommunicator *, GPIPE_GROUPS + 1> Transfers::communicators() const {
  std::array<NcclCommunicator *, GPIPE_GROUPS + 1> all{};
  *std::ranges::transform(groups, all.begin(), [](auto &group) { return group.get(); }).out =
      world.get();
  return all;
}

void Transfers::poll() const {
  for (const NcclCommunicator *communicator : communicators())
    if (communicator)
      communicator->poll();
}

void Transfers::disconnect() noexcept {
  try {
    if (!network.watchdog.isAborted() && !isBusy()) {
      for (NcclCommunicator *communicator : communicators())
        if (communicator)
          communicator->close();
      return;
    }
  } catch (...) { // NOLINT(bugprone-empty-catch): aborting is all that is left to do.
  }
  network.watchdog.abort();
  std::vector<ncclComm_t> handles;
  for (NcclCommunicator *communicator : communicators())
    handles.push_back(communicator ? communicator->release() : nullptr);
  abortCommunicators(handles);
}

} // namespace gpipe::runtime::cuda
