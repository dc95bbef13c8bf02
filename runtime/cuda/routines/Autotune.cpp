// Times the ways to run a routine, on buffers of its own.

#include "core/Program.h"
#include "cuda/Libraries.h"
#include "cuda/Streams.h"
#include "cuda/routines/Launch.h"
#include "cuda/routines/Routines.h"

#include <algorithm>
#include <cmath>

namespace gpipe::runtime::cuda {
namespace {

/// In every float type this makes ordinary numbers. Zeros would let the GPU run faster than it can
/// on real data.
constexpr int kFiller = 0x2e;

float millisecondsOf(const std::function<void()> &issue, cudaStream_t stream) {
  auto start = own(cudaEventCreateWithFlags, cudaEventDestroy, cudaEventDefault);
  auto end = own(cudaEventCreateWithFlags, cudaEventDestroy, cudaEventDefault);
  check(cudaEventRecord(start.get(), stream));
  issue();
  check(cudaEventRecord(end.get(), stream));
  check(cudaStreamSynchronize(stream));
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
  return milliseconds;
}

/// The least of a few timings. If steps are replayed as graphs then so are these, since the host
/// can take far longer to enqueue a small convolution than the GPU to run it.
float timeOf(const Routine &candidate, void *const *buffers, std::byte *workspace,
             const Libraries &libraries, float toBeat) {
  constexpr int kTimings = 3, kRuns = 4;
  constexpr float kHopeless = 3, kLaunchMilliseconds = 0.1F;
  cudaStream_t stream = libraries.stream;
  candidate.run(buffers, workspace); // Loads its kernels, which a capture may not.
  std::function<void()> issue = [&] { candidate.run(buffers, workspace); };
  if (libraries.options.graphs)
    issue = [stream, graph = captureGraph(stream, issue)] {
      check(cudaGraphLaunch(graph.get(), stream));
    };
  // Some of cuDNN's algorithms take far too long to time in full.
  if (millisecondsOf(issue, stream) > kHopeless * toBeat + kLaunchMilliseconds)
    return INFINITY;

  auto repeat = [&] {
    for (int run = 0; run < kRuns; ++run)
      issue();
  };
  float least = INFINITY;
  for (int timing = 0; timing < kTimings; ++timing) {
    repeat(); // Keeps the GPU busy while the timed work is enqueued.
    least = std::min(least, millisecondsOf(repeat, stream) / kRuns);
  }
  return least;
}

} // namespace

Routine chooseAmong(Libraries &libraries, const gpipe_routine &routine,
                    const std::vector<Routine> &candidates) {
  if (!libraries.options.autotune || candidates.size() == 1)
    return candidates.front();

  size_t bytes = std::ranges::max(candidates, {}, &Routine::workspaceBytes).workspaceBytes;
  std::vector<size_t> offsets;
  for (const gpipe_operand &operand : items(routine.operands)) {
    offsets.push_back(alignedPart(bytes));
    bytes = offsets.back() + operand.bytes;
  }
  Memory memory = allocateFilled(bytes, kFiller, libraries.stream);
  if (!memory) // The program may fit all the same.
    return candidates.front();
  std::vector<void *> buffers;
  buffers.reserve(offsets.size());
  for (size_t offset : offsets)
    buffers.push_back(memory.get() + offset);

  std::vector<float> times;
  for (const Routine &candidate : candidates)
    try {
      times.push_back(timeOf(candidate, buffers.data(), memory.get(), libraries,
                             times.empty() ? INFINITY : std::ranges::min(times)));
    } catch (const Unsupported &) { // Heuristics sometimes offer what then refuses to run.
      times.push_back(INFINITY);
    }
  check(cudaStreamSynchronize(libraries.stream));
  Routine fastest = candidates[std::ranges::min_element(times) - times.begin()];
  fastest.method += ", timed";
  return fastest;
}

} // namespace gpipe::runtime::cuda
