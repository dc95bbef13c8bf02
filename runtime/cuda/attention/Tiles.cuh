// Products of 64 x 64 tiles in float32, by a block of 128 threads. Factors lie in shared memory,
// and each thread keeps 8 x 4 elements of a result in registers.

#pragma once

#include "gpipe/kernels.cuh"
#include "gpipe/program.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace gpipe::runtime::cuda::tiles {

constexpr int kTile = 64, kThreads = 128;
/// A thread's share of a result, and how many threads share one of its rows.
constexpr int kRows = 8, kColumns = 4, kLanes = kTile / kColumns;

/// What one instruction loads.
template <typename T>
struct alignas(4 * sizeof(T)) Quad {
  T at[4];
};

/// The padding starts each row four banks after the last.
using Tile = Quad<float>[kTile][kLanes + 1];
using Share = float[kRows][kColumns];

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x) % kLanes; }

/// The row of a thread's `i`-th results. A warp has 16 adjacent rows, which its halves take in
/// turn.
__device__ __forceinline__ int rowOf(int i) {
  int half = static_cast<int>(threadIdx.x) / kLanes;
  return half / 2 * 2 * kRows + half % 2 + 2 * i;
}

/// The column of a thread's `j`-th results of `multiplyTransposed`.
__device__ __forceinline__ int columnOf(int j) { return lane() + j * kLanes; }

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

/// Copies the first tile of `matrix`, and fills what lies beyond its edges with zeros.
__device__ __forceinline__ void loadTile(Tile &tile, const Matrix &matrix) {
  constexpr int kRowsAtOnce = kThreads / kLanes;
  int firstRow = static_cast<int>(threadIdx.x) / kLanes, column = 4 * lane();
  withElements(matrix.type, matrix.data, [&]<typename T>(const T *data) {
    const T *corner = data + matrix.offset;
    if (reinterpret_cast<uintptr_t>(corner) % sizeof(Quad<T>) == 0 && matrix.stride % 4 == 0 &&
        matrix.columns % 4 == 0) {
#pragma unroll 4
      for (int step = 0; step < kTile / kRowsAtOnce; ++step) {
        int row = firstRow + step * kRowsAtOnce;
        Quad<T> quad{};
        if (row < matrix.rows && column < matrix.columns)
          quad = *reinterpret_cast<const Quad<T> *>(corner + row * matrix.stride + column);
        tile[row][lane()] = {{quad.at[0], quad.at[1], quad.at[2], quad.at[3]}};
      }
      return;
    }
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < kTile * kTile; i += kThreads) {
      int row = i / kTile, at = i % kTile;
      bool inside = row < matrix.rows && at < matrix.columns;
      tile[row][at / 4].at[at % 4] =
          inside ? static_cast<float>(corner[row * matrix.stride + at]) : 0.0F;
    }
  });
}

/// The two factors of a product. Each function that uses them first waits for their last readers.
struct Factors {
  Tile left, right;
};

/// Sets `result` to the first tile of a b', with the columns of `columnOf`. Each sum runs in the
/// order of the columns, so b a' has the same bits.
__device__ __forceinline__ void multiplyTransposed(Share &result, Factors &factors, const Matrix &a,
                                                   const Matrix &b) {
#pragma unroll
  for (auto &row : result)
    for (float &element : row)
      element = 0;
  for (int start = 0; start < a.columns; start += kTile) {
    __syncthreads();
    loadTile(factors.left, a.from(0, start));
    loadTile(factors.right, b.from(0, start));
    __syncthreads();
    int quads = rowOf(0) < a.rows ? (withinTile(a.columns - start) + 3) / 4 : 0;
#pragma unroll 1
    for (int quad = 0; quad < quads; ++quad) {
      Quad<float> right[kColumns];
      for (int j = 0; j < kColumns; ++j)
        right[j] = factors.right[columnOf(j)][quad];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        Quad<float> left = factors.left[rowOf(i)][quad];
        for (int k = 0; k < 4; ++k)
          for (int j = 0; j < kColumns; ++j)
            result[i][j] += left.at[k] * right[j].at[k];
      }
    }
  }
}

/// Adds the first `rows` rows of `weights` b to `sums`, which lie side by side and hold four
/// adjacent columns a thread. `weights` has the columns of `columnOf`, and zeros past b's last row.
/// All threads must have passed a barrier since they last read `factors`.
template <int Width>
__device__ __forceinline__ void accumulate(Share (&sums)[Width], Factors &factors,
                                           const Share &weights, int rows, const Matrix &b) {
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    for (int j = 0; j < kColumns; ++j)
      factors.left[rowOf(i)][columnOf(j) / 4].at[columnOf(j) % 4] = weights[i][j];
#pragma unroll
  for (int part = 0; part < Width; ++part) {
    if (part > 0)
      __syncthreads();
    loadTile(factors.right, b.from(0, part * kTile));
    __syncthreads();
    bool needed = rowOf(0) < rows && part * kTile + 4 * lane() < b.columns;
    int quads = needed ? (withinTile(b.rows) + 3) / 4 : 0;
#pragma unroll 1
    for (int quad = 0; quad < quads; ++quad) {
      Quad<float> right[4];
      for (int k = 0; k < 4; ++k)
        right[k] = factors.right[4 * quad + k][lane()];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        Quad<float> left = factors.left[rowOf(i)][quad];
        for (int k = 0; k < 4; ++k)
          for (int j = 0; j < kColumns; ++j)
            sums[part][i][j] += left.at[k] * right[k].at[j];
      }
    }
  }
}

/// Writes the results of `accumulate`, as far as `matrix` reaches.
template <int Width>
__device__ __forceinline__ void store(const Matrix &matrix, const Share (&sums)[Width]) {
  withElements(matrix.type, matrix.data, [&]<typename T>(T *data) {
#pragma unroll
    for (int part = 0; part < Width; ++part) {
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        for (int j = 0; j < kColumns; ++j)
          if (int column = part * kTile + 4 * lane() + j;
              rowOf(i) < matrix.rows && column < matrix.columns)
            data[matrix.offset + rowOf(i) * matrix.stride + column] = T(sums[part][i][j]);
    }
  });
}

} // namespace gpipe::runtime::cuda::tiles
