// How the CUDA runtime finds a program's generated kernels.

#pragma once

namespace gpipe::cuda {

/// A kernel whose parameters are all buffers.
struct Kernel {
  const void *entry;
  int buffers;
  unsigned blocks, threads;
};

/// The generated `.cu` file defines this.
const Kernel &generatedKernel(int index);

} // namespace gpipe::cuda
