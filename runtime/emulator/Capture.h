// Sends a call's work to its stream, or to the graph that the stream is being captured into.

#pragma once

#include "emulator/Streams.h"

namespace gpipe::emulator {

/// Returns the error that an earlier kernel left on the GPU.
cudaError_t issue(cudaStream_t handle, Operation operation);

// The rest need the machine's lock.

void issue(Lock &lock, Stream &stream, Operation operation);
bool isCapturing(const Stream &stream);
bool isCapturedByCaller(const Stream &stream);
/// Refuses a call that would invalidate a capture in progress.
void checkNotCapturing(std::string_view what);
/// For a stream that is being destroyed.
void abandonCapture(const Stream &stream);

/// An event that was last recorded in a capture stands for a node of that graph.
struct CapturedEvent {
  std::shared_ptr<struct Capture> capture;
  size_t node = 0;
};

CapturedEvent captureRecord(Stream &stream);
/// Brings `stream` into the event's capture, if it is not there yet.
void captureWait(Stream &stream, const CapturedEvent &event);
/// Each launch of the graph waits for what `latestRecord` then gives.
void captureExternalWait(Stream &stream, std::function<std::shared_ptr<Marker>()> latestRecord);

} // namespace gpipe::emulator
