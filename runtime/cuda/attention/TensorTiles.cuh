// Products of tiles of 16-bit floats on tensor cores, from sm_80 on. A warp has 16 rows of a
// result. The PTX manual's sections on `mma.m16n8k16` and `ldmatrix` say which lane holds which
// element.

#pragma once

#include "cuda/attention/Tiles.cuh"

#include <cstring>
#include <type_traits>

namespace gpipe::runtime::cuda::tiles {

struct TensorTiles {
  static constexpr int kRows = 2, kColumns = 16;
  using Share = float[kRows][kColumns];

  /// What one instruction loads.
  using Eight = gpipe::cuda::Pack<uint16_t, 8>;
  /// The padding starts each row four banks after the last.
  using Tile = Eight[kTile][kTile / 8 + 1];
  struct Factors {
    Tile left, right;
  };
  /// A lane's pairs of elements in the quarters of 16 by 16, down and then across.
  using Fragment = gpipe::cuda::Pack<uint32_t, 4>;

  __device__ __forceinline__ static int lane() { return static_cast<int>(threadIdx.x) % 32; }
  __device__ __forceinline__ static int firstRow() {
    return static_cast<int>(threadIdx.x) / 32 * 16;
  }
  __device__ __forceinline__ static int rowOf(int i) { return firstRow() + lane() / 4 + 8 * i; }
  __device__ __forceinline__ static int columnOf(int j) {
    return j / 2 * 8 + lane() % 4 * 2 + j % 2;
  }
  __device__ __forceinline__ static int sumColumnOf(int j) { return columnOf(j); }
  __device__ __forceinline__ static bool leadsRow() { return lane() % 4 == 0; }

  /// It has a barrier, as callers expect.
  template <typename Combine>
  __device__ __forceinline__ static void combineRows(float (&values)[kRows], Combine combine) {
    for (float &value : values)
      for (int distance = 1; distance < 4; distance *= 2)
        value = combine(value, __shfl_xor_sync(gpipe::cuda::kWholeWarp, value, distance));
    __syncthreads();
  }

  /// Copies the first tile of `matrix`, and fills what lies beyond its edges with zeros.
  __device__ __forceinline__ static void loadTile(Tile &tile, const Matrix &matrix) {
    const uint16_t *corner = static_cast<const uint16_t *>(matrix.data) + matrix.offset;
    int column = static_cast<int>(threadIdx.x) % 8 * 8;
    if (reinterpret_cast<uintptr_t>(corner) % sizeof(Eight) == 0 && matrix.stride % 8 == 0 &&
        matrix.columns % 8 == 0) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        int row = static_cast<int>(threadIdx.x) / 8 + step * kThreads / 8;
        tile[row][column / 8] = row < matrix.rows && column < matrix.columns
                                    ? gpipe::cuda::load<8>(corner + row * matrix.stride + column)
                                    : Eight{};
      }
      return;
    }
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < kTile * kTile; i += kThreads) {
      int row = i / kTile, at = i % kTile;
      tile[row][at / 8][at % 8] =
          row < matrix.rows && at < matrix.columns ? corner[row * matrix.stride + at] : 0;
    }
  }

  /// With `Transposes`, each quarter is transposed.
  template <bool Transposes>
  __device__ __forceinline__ static Fragment loadFragment(const Tile &tile, int row, int column) {
    Fragment x;
#if __CUDA_ARCH__ >= 800
    auto address = static_cast<uint32_t>(
        __cvta_generic_to_shared(&tile[row + lane() % 16][column / 8 + lane() / 16]));
    if constexpr (Transposes)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(address)
                   : "memory");
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(address)
                   : "memory");
#else
    for (int quarter = 0; quarter < 4; ++quarter) {
      auto at = [&](int own) -> uint32_t {
        int pair = lane() % 4 * 2 + own, line = lane() / 4;
        return tile[row + quarter % 2 * 8 + (Transposes ? pair : line)][column / 8 + quarter / 2]
                   [Transposes ? line : pair];
      };
      x[quarter] = at(0) | at(1) << 16U;
    }
#endif
    return x;
  }

  /// Adds a b to the eight columns from that of the share's `j` on.
  template <typename T>
  __device__ __forceinline__ static void multiplyAdd(Share &c, int j, const Fragment &a,
                                                     uint32_t upper, uint32_t lower) {
#if __CUDA_ARCH__ >= 800
#define GPIPE_MMA(type)                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
      : "+f"(c[0][j]), "+f"(c[0][j + 1]), "+f"(c[1][j]), "+f"(c[1][j + 1])                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(upper), "r"(lower))
    if constexpr (std::is_same_v<T, __half>)
      GPIPE_MMA("f16");
    else
      GPIPE_MMA("bf16");
#undef GPIPE_MMA
#elif defined(__CUDACC__)
    __trap();
#else
    // What the instruction does, for the emulator.
    auto fetch = [](uint32_t low, uint32_t high, int from) {
      return gpipe::emulator::copyBits<gpipe::cuda::Pack<T, 4>>(
          __shfl_sync(gpipe::cuda::kWholeWarp, low | uint64_t{high} << 32U, from));
    };
    for (int member = 0; member < 4; ++member) {
      int ofRows = lane() / 4 * 4 + member, ofColumns = lane() % 4 * 8 + member;
      gpipe::cuda::Pack<T, 4> rows[]{fetch(a[0], a[2], ofRows), fetch(a[1], a[3], ofRows)},
          columns[]{fetch(upper, lower, ofColumns), fetch(upper, lower, ofColumns + 4)};
      for (int at = 0; at < 16; ++at)
        c[at / 8][j + at / 4 % 2] += static_cast<float>(rows[at / 8][at % 4]) *
                                     static_cast<float>(columns[at / 4 % 2][at % 4]);
    }
#endif
  }

  template <typename Use>
  __device__ __forceinline__ static void withType(gpipe_type type, Use use) {
    if (type == GPIPE_BF16)
      use(__nv_bfloat16());
    else
      use(__half());
  }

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
      withType(a.type, [&]<typename T>(T) {
        for (int k = 0; firstRow() < a.rows && k < withinTile(a.columns - start); k += 16) {
          Fragment left = loadFragment<false>(factors.left, firstRow(), k);
#pragma unroll
          for (int j = 0; j < kColumns; j += 4) {
            Fragment right = loadFragment<false>(factors.right, 4 * j, k);
            multiplyAdd<T>(result, j, left, right[0], right[2]);
            multiplyAdd<T>(result, j + 2, left, right[1], right[3]);
          }
        }
      });
    }
  }

  /// The weights lie in the lanes as a left factor must, so they only need rounding.
  __device__ __forceinline__ static void accumulate(Share (&sums)[kWidth], Factors &factors,
                                                    const Share &weights, int rows,
                                                    const Matrix &b) {
    loadTile(factors.left, b);
    if (b.columns > kTile)
      loadTile(factors.right, b.from(0, kTile));
    __syncthreads();
    withType(b.type, [&]<typename T>(T) {
#pragma unroll
      for (int k = 0; k < kTile; k += 16) {
        if (firstRow() >= rows || k >= b.rows)
          continue;
        gpipe::cuda::Pack<T, 8> rounded;
#pragma unroll
        for (int at = 0; at < 8; ++at)
          rounded[at] = T(weights[at / 2 % 2][k / 4 + at / 4 * 2 + at % 2]);
        Fragment left;
        memcpy(&left, &rounded, sizeof(left));
#pragma unroll
        for (int column = 0; column < kWidth * kTile; column += 16)
          if (column < b.columns) {
            Fragment right = loadFragment<true>(column < kTile ? factors.left : factors.right, k,
                                                column % kTile);
            multiplyAdd<T>(sums[column / kTile], column % kTile / 4, left, right[0], right[1]);
            multiplyAdd<T>(sums[column / kTile], column % kTile / 4 + 2, left, right[2], right[3]);
          }
      }
    });
  }
};

} // namespace gpipe::runtime::cuda::tiles
