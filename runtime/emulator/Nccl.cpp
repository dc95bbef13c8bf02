// Stands in for NCCL's sends and receives. Nothing is buffered: a send holds its stream until the
// matching receive runs.

#include "emulator/Machine.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <nccl.h>
#include <utility>

using namespace gpipe::emulator;

namespace {

struct Operation {
  bool sends;
  void *buffer;
  size_t bytes;
  int peer;
  bool complete = false;
};

/// What the ranks of one communicator share.
struct World {
  std::mutex mutex;
  std::map<int, int> rankOfDevice;
  /// The sends that their streams have reached, by sender and receiver.
  std::map<std::pair<int, int>, std::deque<std::shared_ptr<Operation>>> offered;
  bool aborted = false;
};

struct Group {
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<std::shared_ptr<Operation>> operations;
  bool reached = false;
};

thread_local Group openGroup;

std::shared_ptr<World> findWorld(const ncclUniqueId &id) {
  static std::mutex mutex;
  static std::map<std::string, std::shared_ptr<World>> worlds;
  std::scoped_lock lock(mutex);
  return worlds.try_emplace(id.internal, std::make_shared<World>()).first->second;
}

bool advance(Group &group, World &world, int rank) {
  std::scoped_lock lock(world.mutex);
  if (world.aborted)
    return false; // As with a dead peer, the work never ends.
  if (!std::exchange(group.reached, true))
    for (const auto &operation : group.operations)
      if (operation->sends)
        world.offered[{rank, operation->peer}].push_back(operation);

  for (const auto &receive : group.operations) {
    auto &sends = world.offered[{receive->peer, rank}];
    if (receive->sends || receive->complete || sends.empty())
      continue;
    Operation &send = *sends.front();
    if (send.bytes != receive->bytes)
      violation("rank ", receive->peer, " sends ", send.bytes, " bytes, and rank ", rank,
                " receives ", receive->bytes);
    std::memcpy(receive->buffer, send.buffer, send.bytes);
    send.complete = receive->complete = true;
    sends.pop_front();
  }
  return std::ranges::all_of(group.operations,
                             [](const auto &operation) { return operation->complete; });
}

} // namespace

// NOLINTNEXTLINE(readability-identifier-naming): NCCL's header names this type.
struct ncclComm {
  std::shared_ptr<World> world;
  int rank, ranks;
  /// A group that is reported as in progress, and is not on its stream until a later poll.
  Group pending;

  void enqueuePending() {
    Group group = std::exchange(pending, {});
    if (cudaStream_t stream = group.stream)
      enqueueWaiting(stream, [group, world = world, rank = rank]() mutable {
        return advance(group, *world, rank);
      });
  }
};

static ncclResult_t addToGroup(const Operation &operation, ncclDataType_t type, ncclComm_t comm,
                               cudaStream_t stream) {
  if (type != ncclUint8)
    violation("only messages of bytes are emulated");
  if (operation.peer < 0 || operation.peer >= comm->ranks)
    return ncclInvalidArgument;
  if (comm->pending.stream)
    violation("a communicator is used while its last call is still in progress");
  if (openGroup.stream && (openGroup.stream != stream || openGroup.communicator != comm))
    violation("a group spans streams or communicators, which joins them");
  checkOnDevice(operation.buffer, operation.bytes, "a message");
  ncclGroupStart();
  openGroup.communicator = comm;
  openGroup.stream = stream;
  openGroup.operations.push_back(std::make_shared<Operation>(operation));
  return ncclGroupEnd();
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "invalid argument";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
  static std::atomic<int> count = 0;
  *uniqueId = {};
  std::to_string(++count).copy(uniqueId->internal, sizeof(uniqueId->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
  if (!config || config->blocking != 0)
    violation("a communicator is blocking, so it cannot be aborted safely");
  std::shared_ptr<World> world = findWorld(commId);
  std::scoped_lock lock(world->mutex);
  if (!world->rankOfDevice.emplace(currentDevice(), rank).second)
    return ncclInvalidUsage;
  *comm = new ncclComm{world, rank, nranks};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
  if (comm->pending.stream && currentGpu().random() % 2 == 0)
    comm->enqueuePending();
  std::scoped_lock lock(comm->world->mutex);
  bool connected = std::ssize(comm->world->rankOfDevice) == comm->ranks;
  *asyncError = connected && !comm->pending.stream ? ncclSuccess : ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) {
  if (currentGpu().isBusy())
    violation("a communicator is finalised while its GPU is busy");
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    std::scoped_lock lock(comm->world->mutex);
    comm->world->aborted = true;
  }
  return ncclCommDestroy(comm);
}

ncclResult_t ncclGroupStart() {
  ++openGroups();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (openGroups() == 0)
    return ncclInvalidUsage;
  if (--openGroups() > 0 || !openGroup.communicator)
    return ncclSuccess;
  ncclComm_t comm = openGroup.communicator;
  comm->pending = std::exchange(openGroup, {});
  if (currentGpu().random() % 2 == 0)
    return ncclInProgress;
  comm->enqueuePending();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return addToGroup({true, const_cast<void *>(sendbuff), count, peer}, datatype, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return addToGroup({false, recvbuff, count, peer}, datatype, comm, stream);
}
