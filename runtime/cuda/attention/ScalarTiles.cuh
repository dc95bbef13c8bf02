// Products of tiles in float32, for any type on any GPU.

#pragma once

#include "cuda/attention/Tiles.cuh"

namespace gpipe::runtime::cuda::tiles {

struct ScalarTiles {
  /// `kLanes` threads share a row.
  static constexpr int kRows = 8, kColumns = 4, kLanes = kTile / kColumns;
  using Share = float[kRows][kColumns];

  /// What one instruction loads.
  template <typename T>
  struct alignas(4 * sizeof(T)) Quad {
    T at[4];
  };

  /// The padding starts each row four banks after the last.
  using Tile = Quad<float>[kTile][kLanes + 1];
  struct Factors {
    Tile left, right;
  };

  __device__ __forceinline__ static int lane() { return static_cast<int>(threadIdx.x) % kLanes; }

  /// The row of a thread's `i`-th results. A warp has 16 adjacent rows, which its halves take in
  /// turn.
  __device__ __forceinline__ static int rowOf(int i) {
    int half = static_cast<int>(threadIdx.x) / kLanes;
    return half / 2 * 2 * kRows + half % 2 + 2 * i;
  }

  __device__ __forceinline__ static int columnOf(int j) { return lane() + j * kLanes; }

  __device__ __forceinline__ static int sumColumnOf(int j) { return 4 * lane() + j; }
  __device__ __forceinline__ static bool leadsRow() { return lane() == 0; }

  /// Combines each value over the threads that share its row. This needs one barrier, which the
  /// callers need anyway, and another before the next call.
  template <typename Combine>
  __device__ __forceinline__ static void combineRows(float (&values)[kRows], Combine combine) {
    __shared__ Quad<float> partials[kTile][kLanes / 4];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      partials[rowOf(i)][lane() / 4].at[lane() % 4] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      for (int quad = 0; quad < kLanes / 4; ++quad) {
        Quad<float> four = partials[rowOf(i)][quad];
        float value = combine(combine(four.at[0], four.at[1]), combine(four.at[2], four.at[3]));
        values[i] = quad == 0 ? value : combine(values[i], value);
      }
  }

  /// Copies the first tile of `matrix`, and fills what lies beyond its edges with zeros.
  __device__ __forceinline__ static void loadTile(Tile &tile, const Matrix &matrix) {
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

  /// Each sum runs in the order of the columns, so b a' has the same bits.
  __device__ __forceinline__ static void multiplyTransposed(Share &result, Factors &factors,
                                                            const Matrix &a, const Matrix &b) {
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

  __device__ __forceinline__ static void accumulate(Share (&sums)[kWidth], Factors &factors,
                                                    const Share &weights, int rows,
                                                    const Matrix &b) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      for (int j = 0; j < kColumns; ++j)
        factors.left[rowOf(i)][columnOf(j) / 4].at[columnOf(j) % 4] = weights[i][j];
#pragma unroll
    for (int part = 0; part < kWidth; ++part) {
      if (part * kTile >= b.columns)
        break;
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
};

} // namespace gpipe::runtime::cuda::tiles
