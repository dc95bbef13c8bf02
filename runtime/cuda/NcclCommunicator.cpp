#include "cuda/NcclCommunicator.h"

#include "cuda/Annotations.h"

#include <array>

namespace gpipe::runtime::cuda {
namespace {

constexpr std::array kTypes{ncclFloat32, ncclFloat16, ncclBfloat16, ncclFloat64,
                            ncclUint8,   ncclInt32,   ncclInt64};
constexpr std::array kOperators{ncclSum, ncclMax, ncclMin};

} // namespace

class NcclCommunicator::Enqueued final : public Request {
public:
  Enqueued(const NcclCommunicator &communicator, std::string_view action)
      : communicator(communicator), action(action) {
    check(cudaEventRecord(end.get(), communicator.owner.stream.get()));
  }

  bool isComplete() override {
    communicator.owner.watchdog.throwIfAborted();
    communicator.poll();
    return cuda::isComplete(cudaEventQuery(end.get()));
  }
  void wait() override {
    communicator.owner.watchdog.waitUntil(communicator.owner.worldRank, action,
                                          [this] { return isComplete(); });
  }

private:
  const NcclCommunicator &communicator;
  std::string_view action;
  Owned<cudaEvent_t> end = makeEvent();
};

NcclCommunicator::NcclCommunicator(std::shared_ptr<Communicator> hosts, Owner itsOwner,
                                   int channels)
    : Communicator(hosts->rank(), hosts->size()), bootstrap(std::move(hosts)),
      owner(std::move(itsOwner)) {
  checkNcclVersion();
  ncclUniqueId id{};
  if (rank() == 0)
    check(ncclGetUniqueId(&id));
  bootstrap->run(Call::broadcast(&id, &id, sizeof(id), DataType::U8, 0));
  void *byte = nullptr;
  check(cudaMalloc(&byte, 1));
  token = {byte, cudaFree};

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.maxCTAs = channels;
  try {
    check(ncclCommInitRankConfig(&handle, size(), id, rank(), &config));
    settle("start of NCCL");
  } catch (...) {
    abortCommunicators({release()});
    throw;
  }
}

// Through the hosts, since a non-blocking `ncclCommSplit` hands over its result differently from
// one release to the next.
std::unique_ptr<NcclCommunicator> NcclCommunicator::divide(int color, int key, int channels) {
  std::unique_ptr<Communicator> hosts = bootstrap->split(color, key);
  return hosts ? std::make_unique<NcclCommunicator>(std::move(hosts), owner, channels) : nullptr;
}

void NcclCommunicator::abort() {
  owner.watchdog.abort();
  bootstrap->abort();
}

std::unique_ptr<Request> NcclCommunicator::start(std::span<const Call> group) {
  std::string_view action = group.size() == 1 ? group.front().name() : "group of calls";
  owner.watchdog.throwIfAborted();
  enqueue(group, action);
  return std::make_unique<Enqueued>(*this, action);
}

void NcclCommunicator::enqueue(std::span<const Call> group, std::string_view action) {
  for (const Call &call : group)
    call.check(rank(), size());
  check(ncclGroupStart());
  try {
    for (const Call &call : group)
      add(call);
  } catch (...) {
    ncclGroupEnd(); // Or else the abort would only join this group.
    throw;
  }
  check(ncclGroupEnd());
  settle(action);
}

void NcclCommunicator::add(const Call &call) {
  const auto &[kind, input, output, count, dataType, reduction, peer, identity] = call;
  ncclDataType_t type = kTypes.at(static_cast<size_t>(dataType));
  ncclRedOp_t op = kOperators.at(static_cast<size_t>(reduction));
  cudaStream_t stream = owner.stream.get();
  declareMessage(identity);
  switch (kind) {
  case Call::Kind::Send:
    return check(ncclSend(input, count, type, peer, handle, stream));
  case Call::Kind::Receive:
    return check(ncclRecv(output, count, type, peer, handle, stream));
  case Call::Kind::AllReduce:
    return check(ncclAllReduce(input, output, count, type, op, handle, stream));
  case Call::Kind::AllGather:
    return check(ncclAllGather(input, output, count, type, handle, stream));
  case Call::Kind::Reduce:
    return check(ncclReduce(input, output, count, type, op, peer, handle, stream));
  case Call::Kind::Broadcast:
    return check(ncclBroadcast(input, output, count, type, peer, handle, stream));
  case Call::Kind::ReduceScatter:
    return check(ncclReduceScatter(input, output, count, type, op, handle, stream));
  case Call::Kind::AllToAll: // NCCL has its own only from 2.28 on.
    for (int other = 0; other < size(); ++other) {
      size_t offset = other * call.bytes();
      add(Call::send(static_cast<const char *>(input) + offset, count, dataType, other));
      add(Call::receive(static_cast<char *>(output) + offset, count, dataType, other));
    }
    return;
  case Call::Kind::Barrier:
    return add(Call::allReduce(token.get(), token.get(), 1, DataType::U8));
  }
}

void NcclCommunicator::settle(std::string_view action) const {
  owner.watchdog.waitUntil(owner.worldRank, action, [this] { return poll(); });
}

bool NcclCommunicator::poll() const {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(handle, &state));
  check(state);
  return state == ncclSuccess;
}

void NcclCommunicator::close() {
  check(ncclCommFinalize(handle));
  settle("shutdown of NCCL");
  check(ncclCommDestroy(release()));
}

} // namespace gpipe::runtime::cuda
