// How the CUDA runtime finds a program's generated kernels, and the sizes that they and the
// compiler must agree on.

#pragma once

namespace gpipe::cuda {

inline constexpr int kWarpThreads = 32;
/// The threads of a block, for all kernels but those with very long rows.
inline constexpr int kBlockThreads = 256;
/// The most elements that a thread takes at a time.
inline constexpr int kWidestPack = 8;
/// The longest row that a block's registers hold, at 32 elements a thread.
inline constexpr int kLongestHeldRow = 8192;

/// Where the blocks of a kernel meet. `counters` are the kernel's own: they start at zero, and it
/// leaves them so. `partials` is workspace.
struct Scratch {
  unsigned *counters;
  float *partials;
};

/// Its parameters are its buffers and then, if it has counters, a `Scratch`. With
/// `GPIPE_CUT_ROW`, the last is the number of live rows.
struct Kernel {
  const void *entry;
  int buffers;
  unsigned blocks, threads;
  /// Whether the buffers come as one parameter: a struct that holds an array of them.
  bool packed = false;
  unsigned counters = 0, partials = 0;
};

/// The generated `.cu` file defines this.
const Kernel &generatedKernel(int index);

} // namespace gpipe::cuda
