// Chooses what runs each kind of routine.

#include "cuda/Annotations.h"
#include "cuda/Libraries.h"
#include "cuda/attention/Attention.h"
#include "cuda/routines/Launch.h"
#include "cuda/routines/Routines.h"
#include "gpipe/launch.h"

#include <algorithm>

namespace gpipe::runtime::cuda {
namespace {

Memory allocateCounters(unsigned count, cudaStream_t stream) {
  size_t bytes = count * sizeof(unsigned);
  Memory counters = allocateFilled(bytes, 0, stream);
  if (!counters)
    throw Error("the GPU is out of memory; compile with more --stages or --micro-batches");
  declarePrivate(counters.get(), static_cast<gpipe_int>(bytes));
  return counters;
}

Routine prepareGenerated(const gpipe::cuda::Kernel &kernel, const gpipe_bound &bound,
                         cudaStream_t stream) {
  // A thread may take several rows, so fewer than a quantum have no prefix of the blocks.
  gpipe_int covered =
      std::min((bound.rows + kRowQuantum - 1) / kRowQuantum * kRowQuantum, bound.capacity);
  // Nor have those of blocks that share an item, which are numbered part by part.
  gpipe_int blocks = bound.cut == GPIPE_CUT_ITEMS && kernel.counters == 0
                         ? (kernel.blocks * covered + bound.capacity - 1) / bound.capacity
                         : kernel.blocks;
  Launch launch(kernel.entry, static_cast<unsigned>(blocks), kernel.threads, stream);
  Memory counters = kernel.counters > 0 ? allocateCounters(kernel.counters, stream) : nullptr;
  // A packed parameter starts where the first buffer's pointer is, and runs on over the others.
  int parameters = kernel.packed ? 1 : kernel.buffers;
  std::vector<void *> arguments(parameters + 2);
  return {[=, rows = bound.rows](void *const *buffers, std::byte *workspace) mutable {
            gpipe::cuda::Scratch scratch{reinterpret_cast<unsigned *>(counters.get()),
                                         reinterpret_cast<float *>(workspace)};
            for (int i = 0; i < parameters; ++i)
              arguments[i] = static_cast<void *>(const_cast<void **>(&buffers[i]));
            arguments[parameters] = &scratch;
            arguments[counters ? parameters + 1 : parameters] = &rows;
            launch(arguments.data());
          },
          kernel.partials * sizeof(float)};
}

} // namespace

Routine inSequence(const std::vector<Routine> &routines, std::string method) {
  size_t calls = 0;
  for (const Routine &routine : routines)
    calls += routine.calls;
  return {[routines](void *const *buffers, std::byte *workspace) {
            for (const Routine &routine : routines)
              routine.run(buffers, workspace);
          },
          std::ranges::max(routines, {}, &Routine::workspaceBytes).workspaceBytes,
          std::move(method), calls};
}

Routine prepareRoutine(Libraries &libraries, const gpipe_routine &routine, int *badIndex) {
  cudaStream_t stream = libraries.stream;
  switch (routine.function) {
  case GPIPE_KERNEL:
    return prepareGenerated(gpipe::cuda::generatedKernel(routine.kernel), routine.bound, stream);
  case GPIPE_MATMUL:
    return routine.matmul.experts > 0 ? prepareRoutedMatmul(stream, routine)
                                      : prepareMatmul(libraries, routine);
  case GPIPE_SORT:
  case GPIPE_SCAN:
  case GPIPE_SUPPRESS:
    return prepareRowPass(stream, routine);
  case GPIPE_CONV:
  case GPIPE_CONV_INPUT_GRAD:
  case GPIPE_CONV_FILTER_GRAD:
    return prepareConvolution(libraries, routine);
  case GPIPE_POOL:
    return preparePool(stream, routine);
  case GPIPE_POOL_GRAD:
    return preparePoolGrad(stream, routine, libraries.options.workspaceLimit);
  case GPIPE_GATHER:
    declarePrivate(badIndex, sizeof(*badIndex));
    return prepareGather(stream, routine, badIndex);
  case GPIPE_SCATTER_ADD:
    declarePrivate(badIndex, sizeof(*badIndex));
    return prepareScatterAdd(stream, routine, badIndex);
  case GPIPE_ATTENTION:
  case GPIPE_ATTENTION_GRAD:
    return prepareAttention(libraries, routine);
  case GPIPE_CACHED_ATTENTION:
  case GPIPE_CROSS_ATTENTION:
    return prepareCachedAttention(stream, routine);
  case GPIPE_SAMPLE:
    return prepareSampler(stream, routine.sampler);
  case GPIPE_COLLECTIVE: // The core runs these two.
  case GPIPE_LOOP:
    break;
  }
  throw Error("the program calls a routine that CUDA lacks");
}

} // namespace gpipe::runtime::cuda
