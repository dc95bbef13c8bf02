// Stands in for NCCL's functions.

#include "emulator/Capture.h"
#include "emulator/Declarations.h"
#include "emulator/Memory.h"
#include "emulator/Settings.h"
#include "emulator/nccl/World.h"

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

using namespace gpipe::emulator;
using namespace gpipe::emulator::nccl;
using gpipe::concat;
using gpipe::runtime::DataType;
using gpipe::runtime::Processes;
using gpipe::runtime::Reduction;

namespace {

/// The runtime's type, if it has one, and the size.
std::pair<std::optional<DataType>, size_t> describeType(ncclDataType_t type) {
  switch (type) {
  case ncclUint8:
    return {DataType::U8, 1};
  case ncclFloat16:
    return {DataType::F16, 2};
  case ncclBfloat16:
    return {DataType::BF16, 2};
  case ncclInt32:
    return {DataType::I32, 4};
  case ncclFloat32:
    return {DataType::F32, 4};
  case ncclInt64:
    return {DataType::I64, 8};
  case ncclFloat64:
    return {DataType::F64, 8};
  case ncclInt8:
    return {std::nullopt, 1};
  case ncclUint32:
    return {std::nullopt, 4};
  case ncclUint64:
    return {std::nullopt, 8};
  default:
    violation("NCCL's type ", type, " is not emulated");
  }
}

Reduction reductionOf(ncclRedOp_t op) {
  if (op != ncclSum && op != ncclMax && op != ncclMin)
    violation("NCCL's operator ", op, " is not emulated");
  return op == ncclSum ? Reduction::Sum : op == ncclMax ? Reduction::Max : Reduction::Min;
}

/// One run of a group. Its calls advance independently.
class Transfers final : public Exchange {
public:
  Transfers(std::shared_ptr<World> shared, const std::vector<Call> &calls, Stream &stream)
      : world(std::move(shared)), rank(calls.front().rank) {
    std::string ranges = currentHost()->describeRanges();
    for (const Call &call : calls) {
      ends.push_back(std::make_shared<End>(
          End{call, stream.shared_from_this(), ranges.empty() ? "" : " in " + ranges}));
      world->enqueue(ends.back());
    }
  }

  void start() override {
    injectFaults();
    for (const auto &end : ends)
      world->reach(*end);
  }

  bool isComplete() const override {
    return world->members.at(rank).aborted || std::ranges::all_of(ends, &End::complete);
  }

  Obstacle obstacle() const override {
    return world->obstacleOf(**std::ranges::find(ends, false, &End::complete));
  }

private:
  void injectFaults() {
    Member &self = world->members.at(rank);
    if (strikes("stalled-transfer"))
      self.silent = true;
    if (strikes("nccl-error")) {
      self.silent = true;
      self.fail(ncclSystemError, "an injected fault");
    }
    if (strikes("dead-peer")) {
      self.silent = true;
      for (auto &[other, member] : world->members)
        if (other != rank)
          member.fail(ncclRemoteError, "a peer has closed its connection");
    }
  }

  std::shared_ptr<World> world;
  int rank;
  std::vector<std::shared_ptr<End>> ends;
};

struct Group {
  ncclComm_t communicator = nullptr;
  std::shared_ptr<Stream> stream;
  std::vector<Call> calls;
};

thread_local Group openGroup;

int version() { return ncclRelease() > 0 ? ncclRelease() : NCCL_VERSION_CODE; }

std::string identifyGpu(int rank) {
  const char *host = std::getenv("NCCL_HOSTID"),
             *shares = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  if (version() >= NCCL_VERSION(2, 30, 0) && shares && std::string_view(shares) == "1")
    return concat("the share of rank ", rank);
  if (host)
    return concat(host, " ", currentDevice());
  cudaDeviceProp properties{};
  cudaGetDeviceProperties(&properties, currentDevice());
  return {properties.uuid.bytes, sizeof(properties.uuid)};
}

/// What the first call of its kind takes of the GPU, as among H100s on NVSwitch.
size_t bytesToConnect(const Call &call, int mostChannels) {
  constexpr size_t kMib = size_t{1} << 20U;
  if (!call.isMessage())
    return std::min(mostChannels, 24) * (12 * kMib);
  if (call.peer == call.rank)
    return 0;
  return std::bit_ceil<size_t>(std::min(mostChannels, 32)) * (call.sends() ? 2 : 10) * kMib;
}

} // namespace

// NOLINTNEXTLINE(readability-identifier-naming): NCCL's header names this type.
struct ncclComm {
  std::shared_ptr<World> world;
  int rank, mostChannels;
  std::vector<std::shared_ptr<void>> buffers;
  /// A group that is reported as in progress, and is not on its stream until a later poll.
  Group pending;
  bool finalized = false;

  Member &self() const { return world->members.at(rank); }

  std::vector<Touch> touchesOf(const Call &call) const {
    std::vector<Touch> touches{{call.input, call.inputOf(rank, world->ranks).size(), false},
                               {call.output, call.outputOf(rank, world->ranks).size(), true}};
    std::erase_if(touches, [](const Touch &touch) { return touch.bytes == 0; });
    return touches;
  }

  void connect(const Call &call) {
    if (!world->connect(call))
      return;
    size_t bytes = bytesToConnect(call, mostChannels);
    if (!buffers.emplace_back(claim(bytes, self().device)))
      self().fail(ncclUnhandledCudaError, concat("out of memory for ", bytes, " bytes of buffers"));
  }

  void refuseSharedGpu() const {
    for (const auto &[other, member] : world->members)
      if (other != rank && member.gpu == self().gpu)
        self().fail(ncclInvalidUsage, concat("ranks ", rank, " and ", other, " are on one GPU"));
  }

  /// Its own transfers give up. Its peers' never end.
  void leave() {
    world->leave(rank);
    if (pending.stream)
      pending.stream->awaitsNccl = false;
    noteChange();
  }

  /// A peer whose host has yet to ask for a channel that the pending group needs.
  std::optional<int> absentPeer() const {
    for (const Call &call : pending.calls)
      if (std::optional<int> peer = world->absentPeer(call))
        return peer;
    return std::nullopt;
  }

  /// Half of the time, puts the pending group on its stream if it can go there.
  void maybeEnqueue(Lock &lock) {
    if (!pending.stream || absentPeer() || currentGpu().random() % 2 == 0)
      return;
    Group group = std::exchange(pending, {});
    group.stream->awaitsNccl = false;
    const Call &first = group.calls.front();
    Operation operation{
        first.isMessage() ? concat(first.sends() ? "a send from rank " : "a receive of rank ", rank)
                          : concat("the ", first.name(), " of rank ", rank)};
    for (Call &call : group.calls) {
      call.captured = isCapturing(*group.stream);
      for (const Touch &touch : touchesOf(call))
        operation.touches.push_back(touch);
    }
    operation.makeExchange = [world = world, calls = group.calls](Stream &stream) {
      return std::make_shared<Transfers>(world, calls, stream);
    };
    issue(lock, *group.stream, std::move(operation));
  }
};

static ncclResult_t addToGroup(const gpipe::runtime::Call &what, ncclDataType_t type,
                               ncclComm_t comm, cudaStream_t stream) {
  Call call{what, comm->rank, type, currentMessage()};
  auto [known, bytes] = describeType(type);
  if (!call.reduces())
    call.count *= bytes;
  else if (known)
    call.type = *known;
  else
    violation("a reduction of NCCL's type ", type, " is not emulated");
  if (call.peer < 0 || call.peer >= comm->world->ranks)
    return ncclInvalidArgument;
  {
    Lock lock = lockMachine();
    if (comm->self().error != ncclSuccess)
      return comm->self().error;
    if (comm->pending.stream || !comm->world->isComplete())
      violation("a communicator is used while its last call is still in progress");
    if (comm->finalized || comm->self().device != currentDevice())
      violation("a communicator is used after it was finalised, or with another GPU");
    if (!stream)
      checkStream(stream);
    if (openGroup.stream && (openGroup.stream.get() != stream || openGroup.communicator != comm))
      violation("a group spans streams or communicators, which joins them");
    for (const Touch &touch : comm->touchesOf(call))
      checkOnDevice(touch.start, touch.bytes, call.isMessage() ? "a message" : "a collective");
    try {
      call.check(comm->rank, comm->world->ranks);
    } catch (const gpipe::Error &error) {
      violation(error.what());
    }
  }
  ncclGroupStart();
  openGroup.communicator = comm;
  openGroup.stream = stream->shared_from_this();
  openGroup.calls.push_back(call);
  return ncclGroupEnd();
}

const char *ncclGetErrorString(ncclResult_t result) {
  switch (result) {
  case ncclSuccess:
    return "no error";
  case ncclUnhandledCudaError:
    return "unhandled cuda error";
  case ncclSystemError:
    return "unhandled system error";
  case ncclRemoteError:
    return "remote process exited or there was a network error";
  case ncclInvalidArgument:
    return "invalid argument";
  case ncclInvalidUsage:
    return "invalid usage";
  default:
    return "an emulated error";
  }
}

const char *ncclGetLastError(ncclComm_t) { return lastError(); }

ncclResult_t ncclGetVersion(int *version) {
  *version = ::version();
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
  static int issued = 0;
  Lock lock = lockMachine();
  *uniqueId = {};
  concat(Processes::current() ? Processes::current()->world().rank() : 0, ".", ++issued)
      .copy(uniqueId->internal, sizeof(uniqueId->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
  if (!config || config->blocking != 0)
    violation("a communicator is blocking, so it cannot be aborted safely");
  if (currentHost()->openGroups > 0)
    violation("a communicator is created inside a group");
  checkDeviceMayWait("a communicator is created");
  Lock lock = lockMachine();
  std::shared_ptr<World> world = World::find(commId.internal, nranks);
  if (!world || rank < 0 || rank >= nranks || world->members.contains(rank))
    return ncclInvalidArgument;
  world->join(rank, identifyGpu(rank));
  *comm = new ncclComm{world, rank, config->maxCTAs > 0 ? config->maxCTAs : 64};
  noteChange();
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
  Lock lock = lockMachine();
  if (comm->self().error == ncclSuccess) {
    World::readLetters();
    comm->refuseSharedGpu();
  }
  *asyncError = comm->self().error;
  if (*asyncError != ncclSuccess)
    return ncclSuccess;
  if (std::optional<int> peer = comm->absentPeer()) {
    // No other thread will run the earlier work that another process may be waiting for.
    if (Processes::current())
      poll(lock, comm->pending.stream->end(), "earlier work");
    pause(lock, {concat("rank ", *peer, " to connect for a first transfer"), nullptr,
                 comm->world->members.at(*peer).host});
  }
  comm->maybeEnqueue(lock);
  if (comm->pending.stream || !comm->world->isComplete())
    *asyncError = ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  checkDeviceMayWait("a communicator is finalised");
  comm->finalized = true;
  return ncclSuccess;
}

/// It waits until the peers in other processes have left too, or have heard of a failure.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm)
    return ncclSuccess;
  Lock lock = lockMachine();
  comm->leave();
  while (comm->world->awaitsOtherProcesses() && Processes::current()->isRunning()) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
    World::readLetters();
  }
  comm->world->forget();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm)
    return ncclSuccess;
  if (!comm->finalized)
    ncclCommFinalize(comm);
  Lock lock = lockMachine();
  comm->leave();
  comm->world->forget();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++currentHost()->openGroups;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  int &depth = currentHost()->openGroups;
  if (depth == 0)
    return ncclInvalidUsage;
  if (--depth > 0 || !openGroup.communicator)
    return ncclSuccess;
  Group group = std::exchange(openGroup, {});
  ncclComm_t comm = group.communicator;
  Lock lock = lockMachine();
  checkStream(group.stream.get()).awaitsNccl = true;
  for (const Call &call : group.calls)
    comm->connect(call);
  comm->pending = std::move(group);
  if (comm->self().error != ncclSuccess)
    return ncclInProgress;
  comm->maybeEnqueue(lock);
  return comm->pending.stream ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return addToGroup(Call::send(sendbuff, count, DataType::U8, peer), datatype, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return addToGroup(Call::receive(recvbuff, count, DataType::U8, peer), datatype, comm, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return addToGroup(Call::allReduce(sendbuff, recvbuff, count, DataType::U8, reductionOf(op)),
                    datatype, comm, stream);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return addToGroup(Call::reduce(sendbuff, recvbuff, count, DataType::U8, root, reductionOf(op)),
                    datatype, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return addToGroup(
      Call::reduceScatter(sendbuff, recvbuff, recvcount, DataType::U8, reductionOf(op)), datatype,
      comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return addToGroup(Call::allGather(sendbuff, recvbuff, sendcount, DataType::U8), datatype, comm,
                    stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return addToGroup(Call::broadcast(sendbuff, recvbuff, count, DataType::U8, root), datatype, comm,
                    stream);
}
