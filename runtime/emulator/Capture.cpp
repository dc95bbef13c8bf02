// Stream capture and CUDA graphs. A graph is what its streams were given, in order, and a launch
// submits that again. Each stream that joined the capture is a lane.

#include "emulator/Capture.h"

#include "emulator/Library.h"
#include "emulator/Settings.h"

#include <algorithm>
#include <map>
#include <optional>

using namespace gpipe::emulator;

namespace {

/// With no operation and nothing to wait for, it records an event.
struct Node {
  size_t lane;
  std::shared_ptr<const Operation> operation;
  std::optional<size_t> awaits;
  /// Gives the latest record of an event outside the graph.
  std::function<std::shared_ptr<Marker>()> external;
};

} // namespace

// NOLINTBEGIN(readability-identifier-naming): CUDA's headers name these types.
struct CUgraph_st {
  int device;
  std::vector<Node> nodes;
  size_t lanes = 1;
};

struct CUgraphExec_st {
  CUgraph_st graph;
  /// The end of its previous launch, which the next one follows even on another stream.
  std::shared_ptr<Marker> previous;
};
// NOLINTEND(readability-identifier-naming)

namespace gpipe::emulator {

struct Capture {
  cudaStreamCaptureMode mode;
  std::shared_ptr<Host> host;
  CUgraph_st graph;
  bool ended = false;
};

namespace {

struct Lane {
  std::shared_ptr<Capture> capture;
  size_t number;
};

std::map<const Stream *, Lane> lanes;

size_t addNode(const Stream &stream, std::shared_ptr<const Operation> operation,
               std::optional<size_t> awaits = std::nullopt) {
  const Lane &lane = lanes.at(&stream);
  lane.capture->graph.nodes.push_back({lane.number, std::move(operation), awaits});
  return lane.capture->graph.nodes.size() - 1;
}

void endCapture(std::shared_ptr<Capture> capture) {
  capture->ended = true;
  std::erase_if(lanes, [&](const auto &entry) { return entry.second.capture == capture; });
}

/// Whether the end of the first lane depends on every operation.
bool isJoined(const CUgraph_st &graph) {
  std::vector<size_t> coveredBelow(graph.lanes);
  coveredBelow[0] = graph.nodes.size();
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    const Node &node = graph.nodes[index];
    if (index >= coveredBelow[node.lane]) {
      if (node.operation)
        return false;
    } else if (node.awaits) {
      size_t &covered = coveredBelow[graph.nodes[*node.awaits].lane];
      covered = std::max(covered, *node.awaits);
    }
  }
  return true;
}

Stream &streamOfLane(Stream &origin, size_t lane) {
  while (origin.branches.size() < lane)
    origin.branches.push_back(&createStream());
  return lane == 0 ? origin : *origin.branches[lane - 1];
}

} // namespace

bool isCapturing(const Stream &stream) { return lanes.contains(&stream); }

bool isCapturedByCaller(const Stream &stream) {
  return isCapturing(stream) && lanes.at(&stream).capture->host == currentHost();
}

void checkNotCapturing(std::string_view what) {
  for (const auto &[stream, lane] : lanes)
    if (lane.capture->mode == cudaStreamCaptureModeGlobal || lane.capture->host == currentHost())
      violation(what, " during a capture");
}

void abandonCapture(const Stream &stream) {
  if (isCapturing(stream))
    endCapture(lanes.at(&stream).capture);
}

void issue(Lock &lock, Stream &stream, Operation operation) {
  auto shared = std::make_shared<const Operation>(std::move(operation));
  if (isCapturing(stream)) {
    addNode(stream, std::move(shared));
    return;
  }
  waitForPlace(lock, stream);
  submit(stream, {std::move(shared)});
}

cudaError_t issue(cudaStream_t handle, Operation operation) {
  Lock lock = lockMachine();
  issue(lock, checkStream(handle), std::move(operation));
  return deviceStatus();
}

CapturedEvent captureRecord(Stream &stream) {
  return {lanes.at(&stream).capture, addNode(stream, nullptr)};
}

void captureWait(Stream &stream, const CapturedEvent &event) {
  if (event.capture && event.capture->ended)
    violation("a stream waits for an event that was last recorded in a capture, which is over");
  if (!isCapturing(stream))
    lanes[&stream] = {event.capture, event.capture->graph.lanes++};
  if (lanes.at(&stream).capture != event.capture)
    violation("a capture waits for an event that was recorded outside it");
  addNode(stream, nullptr, event.node);
}

void captureExternalWait(Stream &stream, std::function<std::shared_ptr<Marker>()> latestRecord) {
  if (!isCapturing(stream))
    violation("a stream that is not being captured makes an external wait");
  lanes.at(&stream).capture->graph.nodes[addNode(stream, nullptr)].external =
      std::move(latestRecord);
}

} // namespace gpipe::emulator

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock lock = lockMachine();
  if (isCapturing(checkStream(stream)))
    violation("a capture begins on a stream that is in one already");
  lanes[stream] = {std::make_shared<Capture>(Capture{mode, currentHost(), {stream->device}}), 0};
  return deviceStatus();
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
  Lock lock = lockMachine();
  *pGraph = nullptr;
  if (!lanes.contains(stream))
    return cudaErrorIllegalState;
  auto [capture, lane] = lanes.at(stream);
  endCapture(capture);
  if (lane != 0 || capture->host != currentHost())
    violation("a capture ends on another stream or thread than it began on");
  if (!isJoined(capture->graph))
    violation("a capture ends before a stream that it forked has joined it again");
  *pGraph = new CUgraph_st(std::move(capture->graph));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *pCaptureStatus) {
  Lock lock = lockMachine();
  *pCaptureStatus =
      lanes.contains(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
  if (!graph || flags != 0)
    return cudaErrorInvalidValue;
  *pGraphExec = new CUgraphExec_st{*graph};
  count("graph-instantiate");
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(pGraphExec, graph, flags);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t graphExec, cudaStream_t stream) {
  Lock lock = lockMachine();
  if (isCapturing(checkStream(stream)))
    violation("a graph is uploaded during a capture");
  return graphExec ? deviceStatus() : cudaErrorInvalidValue;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  if (!graphExec)
    return cudaErrorInvalidValue;
  if (strikes("failed-launch"))
    return cudaErrorLaunchOutOfResources;
  Lock lock = lockMachine();
  const CUgraph_st &graph = graphExec->graph;
  if (isCapturing(checkStream(stream)))
    violation("a graph is launched during a capture");
  if (graph.device != stream->device)
    violation("a graph of GPU ", graph.device, " is launched on GPU ", stream->device);
  waitForPlace(lock, *stream);

  if (graphExec->previous && graphExec->previous->point.stream.get() != stream)
    submit(*stream, {.awaits = graphExec->previous, .takesPlace = false});
  std::vector<std::shared_ptr<Marker>> markers(graph.nodes.size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node &node = graph.nodes[index];
    std::shared_ptr<Marker> awaited;
    if (node.awaits || node.external)
      awaited = node.awaits ? markers[*node.awaits] : node.external();
    else if (!node.operation)
      markers[index] = std::make_shared<Marker>();
    submit(streamOfLane(*stream, node.lane), {node.operation, markers[index], awaited, false});
  }
  graphExec->previous = std::make_shared<Marker>();
  submit(*stream, {.signals = graphExec->previous});
  count("graph-launch");
  return deviceStatus();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  delete graphExec;
  return cudaSuccess;
}
