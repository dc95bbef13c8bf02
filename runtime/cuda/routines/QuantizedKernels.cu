// The kernels that read a quantised matrix, and the GEMM of bytes.

#include "cuda/routines/QuantizedMatrix.cuh"
#include "gpipe/contract/Quantized.h"

namespace gpipe::runtime::cuda {
namespace {

using gpipe::cuda::kWarpThreads;

/// The columns of the result that a warp computes, which share its loads of the rows.
constexpr int kWarpColumns = 4;

/// A warp also takes `Rows` rows, and its lanes the octets of the sum in turn.
template <typename T, int Bits, int Rows>
__global__ void multiplyDirectly(const Pack<T, 8> *__restrict__ a, QuantizedMatrix<Bits> b, void *c,
                                 bool isWide, int m, int n) {
  int rowBlocks = (m + Rows - 1) / Rows, lane = static_cast<int>(threadIdx.x % kWarpThreads);
  gpipe_int warps = gpipe_int{(n + kWarpColumns - 1) / kWarpColumns} * rowBlocks;
  forEachItem(warps * kWarpThreads, [&](gpipe_int item) {
    auto warp = static_cast<int>(item / kWarpThreads);
    int row = warp % rowBlocks * Rows, column = warp / rowBlocks * kWarpColumns;
    float sums[Rows][kWarpColumns] = {};
#pragma unroll 2
    for (unsigned octet = lane; octet < b.octets; octet += kWarpThreads) {
      Pack<float, 8> weights[kWarpColumns];
#pragma unroll
      for (int j = 0; j < kWarpColumns; ++j)
        weights[j] = b.read(gpipe::cuda::minimum(column + j, n - 1), octet);
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        Pack<float, 8> x =
            convert<float>(a[gpipe_int{gpipe::cuda::minimum(row + i, m - 1)} * b.octets + octet]);
#pragma unroll
        for (int e = 0; e < 8 * kWarpColumns; ++e)
          sums[i][e / 8] += x[e % 8] * weights[e / 8][e % 8];
      }
    }
#pragma unroll
    for (int e = 0; e < Rows * kWarpColumns; ++e) {
      int i = e / kWarpColumns, j = e % kWarpColumns;
      float sum = gpipe::cuda::reduceRow<kWarpThreads, float, gpipe::cuda::sum>(sums[i][j]);
      if (lane != e || row + i >= m || column + j >= n)
        continue;
      gpipe_int at = gpipe_int{row + i} * n + column + j;
      if (isWide)
        static_cast<float *>(c)[at] = sum;
      else
        static_cast<T *>(c)[at] = static_cast<T>(sum);
    }
  });
}

template <typename T, int Bits>
__global__ void widen(QuantizedMatrix<Bits> b, Pack<T, 8> *__restrict__ tile, Tile from) {
  forEachItem(from.rows * (from.columns / 8), [&](gpipe_int item) {
    gpipe_int row = item, octet = peel(row, from.columns / 8);
    tile[item] = convert<T>(b.read(from.firstRow + row, from.firstColumn / 8 + octet));
  });
}

/// A block computes a tile of the result with `kTile` on each side, and a thread 4 by 4 of that.
constexpr int kTile = 64, kTileDepth = 16, kThreadsAcross = kTile / 4;

__global__ void multiplyBytes(const uint8_t *__restrict__ a, const int8_t *__restrict__ b,
                              uint32_t *__restrict__ c, gpipe_matmul p) {
  __shared__ int left[kTileDepth][kTile + 1], right[kTileDepth][kTile + 1];
  gpipe_int across = (p.n + kTile - 1) / kTile, down = (p.m + kTile - 1) / kTile;
  int thread = static_cast<int>(threadIdx.x), y = thread / kThreadsAcross,
      x = thread % kThreadsAcross;
  for (gpipe_int tile = blockIdx.x; tile < p.batch[0] * p.batch[1] * down * across;
       tile += gridDim.x) {
    gpipe_int matrix = tile, column = peel(matrix, across) * kTile,
              row = peel(matrix, down) * kTile;
    gpipe_int outer = matrix, inner = peel(outer, p.batch[1]);
    const uint8_t *rows =
        a + p.a_offset + outer * p.a_batch_strides[0] + inner * p.a_batch_strides[1];
    const int8_t *columns =
        b + p.b_offset + outer * p.b_batch_strides[0] + inner * p.b_batch_strides[1];
    uint32_t sums[4][4] = {};
    for (gpipe_int first = 0; first < p.k; first += kTileDepth) {
      __syncthreads();
      for (int e = thread; e < kTileDepth * kTile; e += kThreadsAcross * kThreadsAcross) {
        gpipe_int i = row + e / kTileDepth, k = first + e % kTileDepth;
        left[e % kTileDepth][e / kTileDepth] =
            i < p.m && k < p.k ? rows[p.a_transposed ? k * p.a_leading + i : i * p.a_leading + k]
                               : 0;
        gpipe_int j = column + e % kTile;
        k = first + e / kTile;
        right[e / kTile][e % kTile] =
            j < p.n && k < p.k ? columns[p.b_transposed ? j * p.b_leading + k : k * p.b_leading + j]
                               : 0;
      }
      __syncthreads();
      for (int k = 0; k < kTileDepth; ++k)
#pragma unroll
        for (int e = 0; e < 16; ++e)
          sums[e / 4][e % 4] +=
              left[k][y + e / 4 * kThreadsAcross] * right[k][x + e % 4 * kThreadsAcross];
    }
#pragma unroll
    for (int e = 0; e < 16; ++e)
      if (gpipe_int i = row + y + e / 4 * kThreadsAcross, j = column + x + e % 4 * kThreadsAcross;
          i < p.m && j < p.n)
        c[(matrix * p.m + i) * p.n + j] = sums[e / 4][e % 4];
  }
}

/// Calls `prepare` with a value of the rows' type, and the codes' bits as a constant.
template <typename Prepare>
auto withTypesOf(const gpipe_routine &routine, Prepare prepare) {
  return withFloat(typeOfBuffer(routine, 0), [&](auto element) {
    return routine.matmul.b_bits == 4 ? prepare(element, std::integral_constant<int, 4>())
                                      : prepare(element, std::integral_constant<int, 8>());
  });
}

} // namespace

Routine prepareDirectProduct(cudaStream_t stream, const gpipe_routine &routine) {
  return withTypesOf(routine, [&]<typename T, int Bits>(T, std::integral_constant<int, Bits>) {
    auto m = static_cast<int>(routine.matmul.m), n = static_cast<int>(routine.matmul.n);
    constexpr int kRows = 8;
    gpipe_int warps = gpipe_int{(n + kWarpColumns - 1) / kWarpColumns} * ((m + kRows - 1) / kRows);
    auto launch =
        loadKernel(m == 1 ? &multiplyDirectly<T, Bits, 1> : &multiplyDirectly<T, Bits, kRows>,
                   warps * kWarpThreads, stream);
    return Routine{[=, &routine](void *const *buffers, std::byte *) {
                     launch(Buffer{buffers[0]}, matrixIn<Bits>(routine, buffers),
                            buffers[routine.operands.count - 1], typeOfResult(routine) == GPIPE_F32,
                            m, n);
                   },
                   0, "on the codes"};
  });
}

Routine prepareWidening(cudaStream_t stream, const gpipe_routine &routine, Tile tile) {
  return withTypesOf(routine, [&]<typename T, int Bits>(T, std::integral_constant<int, Bits>) {
    auto launch = loadKernel(widen<T, Bits>, tile.rows * tile.columns / 8, stream);
    return Routine{[=, &routine](void *const *buffers, std::byte *workspace) {
                     launch(matrixIn<Bits>(routine, buffers), Buffer{workspace}, tile);
                   },
                   alignedPart(tile.rows * tile.columns * sizeof(T))};
  });
}

Routine prepareByteMatmul(cudaStream_t stream, const gpipe_matmul &p) {
  gpipe_int tiles =
      p.batch[0] * p.batch[1] * ((p.m + kTile - 1) / kTile) * ((p.n + kTile - 1) / kTile);
  auto launch = loadKernel(multiplyBytes, tiles * kThreadsAcross * kThreadsAcross, stream);
  return {[=](void *const *buffers, std::byte *) {
            launch(Buffer{buffers[0]}, Buffer{buffers[1]}, Buffer{buffers[2]}, p);
          },
          0, "tiles of bytes"};
}

} // namespace gpipe::runtime::cuda
