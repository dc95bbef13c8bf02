// Stands in for the CUDA runtime's calls on streams and events.

#include "emulator/Capture.h"

using namespace gpipe::emulator;

// NOLINTNEXTLINE(readability-identifier-naming): CUDA's headers name this type.
struct CUevent_st {
  int device;
  bool timed;
  /// Its latest record, on a stream or in a capture. A wait binds to the record of its own time.
  std::shared_ptr<Marker> marker;
  CapturedEvent captured;
};

namespace {

cudaError_t statusOf(const gpipe::Error &fault) {
  currentHost()->lastFault = fault.what();
  return kFaultStatus;
}

cudaError_t await(Lock &lock, std::shared_ptr<Marker> marker, bool blocks) {
  std::string reason = marker->point.stream->describe();
  if (blocks)
    block(lock, marker->point, reason);
  else
    poll(lock, marker->point, reason);
  if (cudaError_t status = deviceStatus())
    return status;
  if (!marker->point.isReached())
    return cudaErrorNotReady;
  learn(marker->clock);
  return cudaSuccess;
}

cudaError_t awaitStream(cudaStream_t handle, bool blocks) try {
  Lock lock = lockMachine();
  Stream &stream = checkStream(handle);
  checkNotCapturing("the host queries or waits for a stream");
  auto end = std::make_shared<Marker>(Marker{stream.end(), stream.clock});
  if (stream.tasks.empty())
    return await(lock, end, blocks);
  std::shared_ptr<Marker> &last = stream.tasks.back().signals;
  if (!last)
    last = end;
  return await(lock, last, blocks);
} catch (const gpipe::Error &fault) {
  return statusOf(fault);
}

cudaError_t awaitEvent(cudaEvent_t event, bool blocks) try {
  Lock lock = lockMachine();
  checkNotCapturing("the host queries or waits for an event");
  if (event->captured.capture)
    violation("the host queries or waits for an event that was last recorded in a capture");
  return event->marker ? await(lock, event->marker, blocks) : deviceStatus();
} catch (const gpipe::Error &fault) {
  return statusOf(fault);
}

} // namespace

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int) {
  if (flags != cudaStreamNonBlocking)
    violation("a stream is created that waits for the default stream");
  Lock lock = lockMachine();
  *pStream = &createStream();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Lock lock = lockMachine();
  abandonCapture(*stream);
  destroyStream(lock, *stream);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return awaitStream(stream, /*blocks=*/false); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return awaitStream(stream, /*blocks=*/true);
}

cudaError_t cudaDeviceSynchronize() {
  checkDeviceMayWait("the device is synchronised");
  Lock lock = lockMachine();
  blockForDevice(lock, "the whole device");
  for (const auto &stream : allStreams())
    if (stream->device == currentDevice() && stream->tasks.empty())
      learn(stream->clock);
  return deviceStatus();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = new CUevent_st{currentDevice(), (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock = lockMachine();
  if (event->device != checkStream(stream).device)
    violation("an event of GPU ", event->device, " is recorded on ", stream->describe());
  if (isCapturing(*stream)) {
    event->captured = captureRecord(*stream);
    return deviceStatus();
  }
  waitForPlace(lock, *stream);
  event->captured = {};
  event->marker = std::make_shared<Marker>();
  submit(*stream, {.signals = event->marker});
  return deviceStatus();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  Lock lock = lockMachine();
  if (flags == cudaEventWaitExternal) {
    captureExternalWait(checkStream(stream), [event] { return event->marker; });
    return deviceStatus();
  }
  if (isCapturing(checkStream(stream)) || event->captured.capture) {
    captureWait(*stream, event->captured);
    return deviceStatus();
  }
  std::shared_ptr<Marker> marker = event->marker;
  if (!marker)
    violation("a stream waits for an event that was never recorded, which holds nothing back");
  waitForPlace(lock, *stream);
  submit(*stream, {.awaits = marker});
  return deviceStatus();
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return awaitEvent(event, /*blocks=*/false); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return awaitEvent(event, /*blocks=*/true); }

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  Lock lock = lockMachine();
  for (cudaEvent_t event : {start, end}) {
    if (!event->timed || !event->marker || event->captured.capture)
      return cudaErrorInvalidResourceHandle;
    if (!event->marker->point.isReached())
      return cudaErrorNotReady;
  }
  *ms = std::chrono::duration<float, std::milli>(end->marker->time - start->marker->time).count();
  return cudaSuccess;
}
