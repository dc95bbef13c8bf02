// Products of 64 x 64 tiles, by a block of 128 threads. Factors lie in shared memory, and each
// thread keeps a share of a result in registers.
//
// `ScalarTiles` and `TensorTiles` are two ways to do that, with the same members:
//
// - `Share` has `kRows` by `kColumns` floats, at `rowOf` and `columnOf`. The threads that share a
// row
//   `combineRows`, and one of them `leadsRow`.
// - `multiplyTransposed` sets a share to the first tile of a b'. It first waits for the last
// readers
//   of the `Factors`.
// - `accumulate` adds the first `rows` rows of `weights` b to `sums`, which lie side by side. The
//   weights are zero past b's last row. A barrier must come between it and the last product.
// - `sumColumnOf` says where the elements of those sums lie.

#pragma once

#include "gpipe/contract/CudaLimits.h"
#include "gpipe/kernels.cuh"

namespace gpipe::runtime::cuda::tiles {

constexpr int kTile = kScoreTile, kThreads = 128;
/// Registers hold sums that are so many tiles wide. The pieces of a deeper result each compute the
/// scores.
constexpr int kWidth = 2;

__device__ __forceinline__ int withinTile(int count) { return count < kTile ? count : kTile; }

/// Calls `use` with `data` as a pointer to its elements. Types differ only in loads and stores, so
/// a uniform branch there saves a copy of each kernel for each type.
template <typename Use>
__device__ __forceinline__ void withElements(gpipe_type type, void *data, Use use) {
  if (type == GPIPE_F32)
    use(static_cast<float *>(data));
  else if (type == GPIPE_BF16)
    use(static_cast<__nv_bfloat16 *>(data));
  else
    use(static_cast<__half *>(data));
}

/// A row-major matrix in global memory.
struct Matrix {
  void *data;
  gpipe_type type;
  gpipe_int offset, stride;
  int rows, columns;

  /// What lies below and to the right of an element, itself included.
  __device__ __forceinline__ Matrix from(int row, int column) const {
    return {data, type, offset + row * stride + column, stride, rows - row, columns - column};
  }
};

/// Writes the results of `accumulate`, as far as `matrix` reaches.
template <typename Tiles>
__device__ __forceinline__ void store(const Matrix &matrix,
                                      const typename Tiles::Share (&sums)[kWidth]) {
  withElements(matrix.type, matrix.data, [&]<typename T>(T *data) {
#pragma unroll
    for (int part = 0; part < kWidth; ++part) {
#pragma unroll
      for (int i = 0; i < Tiles::kRows; ++i) {
#pragma unroll
        for (int j = 0; j < Tiles::kColumns; ++j)
          if (int row = Tiles::rowOf(i), column = part * kTile + Tiles::sumColumnOf(j);
              row < matrix.rows && column < matrix.columns)
            data[matrix.offset + row * matrix.stride + column] = T(sums[part][i][j]);
      }
    }
  });
}

} // namespace gpipe::runtime::cuda::tiles
