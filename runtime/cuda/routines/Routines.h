// The CUDA target's routines. Each is planned and loaded when it is prepared, and then only
// enqueues work on its stream.

#pragma once

#include "core/Operands.h"

#include <cuda_runtime_api.h>
#include <optional>

namespace gpipe::runtime::cuda {

class Libraries;

// Through NVIDIA's libraries.

Routine prepareMatmul(Libraries &libraries, const gpipe_routine &routine);
Routine prepareQuantizedMatmul(Libraries &libraries, const gpipe_routine &routine);
Routine prepareFp8Matmul(Libraries &libraries, const gpipe_routine &routine);
Routine prepareConvolution(Libraries &libraries, const gpipe_routine &routine);

/// A matmul of one pair of matrices on padded copies, if those fit the limit on workspace.
std::optional<Routine> preparePaddedMatmul(Libraries &libraries, const gpipe_routine &routine);

/// A 16-bit convolution as a float32 one, if cuDNN has that within the limit on workspace.
std::optional<Routine> prepareWidenedConvolution(Libraries &libraries,
                                                 const gpipe_routine &routine);

/// The first of several ways to run `routine` or, with `autotune`, the one that is timed fastest.
Routine chooseAmong(Libraries &libraries, const gpipe_routine &routine,
                    const std::vector<Routine> &candidates);

/// Runs routines in turn, on the same buffers and workspace.
Routine inSequence(const std::vector<Routine> &routines, std::string method);

// Hand-written kernels. None uses atomics, so every sum has a fixed order.

Routine prepareGather(cudaStream_t stream, const gpipe_routine &routine, int *badIndex);
Routine prepareScatterAdd(cudaStream_t stream, const gpipe_routine &routine, int *badIndex);
Routine preparePool(cudaStream_t stream, const gpipe_routine &routine);
Routine preparePoolGrad(cudaStream_t stream, const gpipe_routine &routine, size_t workspaceLimit);

/// In float32, without tensor cores.
Routine prepareCachedAttention(cudaStream_t stream, const gpipe_routine &routine);
Routine prepareSampler(cudaStream_t stream, const gpipe_sampler &sampler);

Routine prepareRowPass(cudaStream_t stream, const gpipe_routine &routine);
Routine prepareRoutedMatmul(cudaStream_t stream, const gpipe_routine &routine);
Routine prepareByteMatmul(cudaStream_t stream, const gpipe_matmul &p);

/// A quantised GEMM of few rows, whose matrix is held with the sum along its rows.
Routine prepareDirectProduct(cudaStream_t stream, const gpipe_routine &routine);
/// The same on tensor cores, for rows in 16 bits and groups of a multiple of 16 bytes.
std::optional<Routine> prepareTensorProduct(cudaStream_t stream, const gpipe_routine &routine);

/// Part of a quantised matrix as it is held. Its columns are multiples of 8.
struct Tile {
  gpipe_int firstRow, firstColumn, rows, columns;
};

/// Takes a quantised GEMM's buffers, and writes the tile to the workspace, in the type of its rows.
Routine prepareWidening(cudaStream_t stream, const gpipe_routine &routine, Tile tile);

/// A convolution with a group for each channel, if its window is a usual one.
std::optional<Routine> prepareDepthwise(cudaStream_t stream, const gpipe_routine &routine,
                                        size_t workspaceLimit);

/// Any convolution, with no workspace and no tensor cores.
Routine prepareDirectConvolution(cudaStream_t stream, const gpipe_routine &routine);

/// Applies the bias and the activation of a matmul or a convolution to its result, in place. It
/// takes that routine's buffers.
Routine prepareEpilogue(cudaStream_t stream, const gpipe_routine &routine);

/// From a 16-bit float to float32, or back.
Conversion prepareConversion(cudaStream_t stream, gpipe_type from, gpipe_type to, gpipe_int count);

struct MatrixExtent {
  gpipe_type type;
  gpipe_int rows, columns, leading;
};

/// Fills `to` from `from`, and with zeros beyond that. They have one type, or `from` is float32.
Conversion prepareMatrixCopy(cudaStream_t stream, MatrixExtent from, MatrixExtent to);

/// Rounds a bfloat16 matrix, or its transpose, to 8 bits. `largest` is its largest magnitude, as a
/// float. The copy has `roundedBytes`, whose first float is what the elements must be multiplied
/// by.
using Fp8Rounding = std::function<void(const void *matrix, const void *largest, std::byte *copy)>;
Fp8Rounding prepareFp8Rounding(cudaStream_t stream, MatrixExtent from, bool isAligned,
                               bool transposes, bool isGradient);

} // namespace gpipe::runtime::cuda
