#include "cuda/Communicator.h"

#include "cuda/Check.h"

#include <cstdlib>
#include <thread>
#include <utility>

namespace gpipe::runtime::cuda {

using namespace std::chrono_literals;

static void check(ncclResult_t status, Where where = Where::current()) {
  if (status != ncclSuccess && status != ncclInProgress)
    failIn("NCCL", ncclGetErrorString(status), where);
}

Watchdog::Watchdog(int rank, const std::atomic<bool> &aborted)
    : rank(rank), aborted(aborted), limit(10min) {
  if (const char *text = std::getenv("GPIPE_TIMEOUT")) {
    char *end = nullptr;
    limit = std::chrono::duration<double>(std::strtod(text, &end));
    if (*end != '\0' || !(limit.count() > 0))
      throw Error("GPIPE_TIMEOUT must be a positive number of seconds, not ", quote(text));
  }
}

void Watchdog::pause(const char *what, std::chrono::duration<double> waited) const {
  if (aborted)
    throw Aborted();
  if (waited > limit)
    throw Error("rank ", rank, " waited ", limit.count(), " s for ", what,
                "; if that is normal, raise GPIPE_TIMEOUT");
  // Most waits are short, and a sleep would double them.
  if (waited < 200us)
    std::this_thread::yield();
  else
    std::this_thread::sleep_for(20us);
}

ncclUniqueId makeCommunicatorId() {
  ncclUniqueId id{};
  check(ncclGetUniqueId(&id));
  return id;
}

Communicator::Communicator(ncclUniqueId id, int rank, int ranks, const Watchdog &watchdog)
    : watchdog(watchdog) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  check(ncclCommInitRankConfig(&communicator, ranks, id, rank, &config));
  try {
    watchdog.waitUntil("the other ranks to connect", [this] { return poll(); });
  } catch (...) {
    ncclCommAbort(communicator);
    throw;
  }
}

Communicator::~Communicator() {
  if (communicator)
    ncclCommAbort(communicator);
}

void Communicator::enqueue(const Message &message, cudaStream_t stream) {
  check(ncclGroupStart());
  for (std::span<std::byte> buffer : message.buffers)
    check(message.sends ? ncclSend(buffer.data(), buffer.size(), ncclUint8, message.peer,
                                   communicator, stream)
                        : ncclRecv(buffer.data(), buffer.size(), ncclUint8, message.peer,
                                   communicator, stream));
  check(ncclGroupEnd());
  watchdog.waitUntil("NCCL to accept a transfer", [this] { return poll(); });
}

bool Communicator::poll() const {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(communicator, &state));
  check(state);
  return state == ncclSuccess;
}

void Communicator::close() {
  check(ncclCommFinalize(communicator));
  watchdog.waitUntil("the other ranks to finish", [this] { return poll(); });
  check(ncclCommDestroy(std::exchange(communicator, nullptr)));
}

} // namespace gpipe::runtime::cuda
