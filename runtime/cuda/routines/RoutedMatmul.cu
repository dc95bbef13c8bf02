// GEMMs whose rows each have their own expert's matrix. One kernel groups the rows, and the other
// reads them in that order, so the host never learns the routing and a graph can replay both.

#include "cuda/attention/ScalarTiles.cuh"
#include "cuda/attention/TensorTiles.cuh"
#include "cuda/attention/Tiled.h"
#include "cuda/routines/QuantizedMatrix.cuh"
#include "gpipe/contract/Routed.h"

namespace gpipe::runtime::cuda {
namespace {

using gpipe::cuda::kBlockThreads;
using gpipe::cuda::minimum;
using tiles::kThreads;
using tiles::kTile;

/// A block for each expert, and one for the rows that have none. A thread takes a stretch of rows.
__global__ void groupRows(const int64_t *__restrict__ experts, int *__restrict__ order, int rows,
                          int count) {
  __shared__ int earlier[kBlockThreads], own[kBlockThreads];
  auto group = static_cast<int>(blockIdx.x), thread = static_cast<int>(threadIdx.x);
  auto groupOf = [&](int row) {
    return experts[row] >= 0 && experts[row] < count ? static_cast<int>(experts[row]) : count;
  };
  int each = (rows + kBlockThreads - 1) / kBlockThreads, first = minimum(thread * each, rows),
      end = minimum(first + each, rows), below = 0, equal = 0;
  for (int row = first; row < end; ++row) {
    below += groupOf(row) < group;
    equal += groupOf(row) == group;
  }
  earlier[thread] = below;
  own[thread] = equal;
  __syncthreads();
  int place = 0;
  for (int other = 0; other < kBlockThreads; ++other)
    place += earlier[other] + (other < thread ? own[other] : 0);
  int *starts = order + rows;
  if (thread == 0)
    starts[group] = place;
  if (thread == 0 && group == count)
    starts[count + 1] = rows;
  for (int row = first; row < end; ++row)
    if (groupOf(row) == group)
      order[place++] = row;
}

struct Arguments {
  const void *a, *b;
  void *c;
  gpipe_type type, resultType;
  /// Its codes are those of `b`, in either width.
  QuantizedMatrix<8> quantized;
  const int *order, *starts;
  gpipe_int offset, leading, matrixStride;
  int m, n, k, experts, bits;
  bool isOuter, bTransposed, accumulates;
};

/// An operand as it lies in memory: lines, which `order` may pick, of contiguous elements.
struct Lines {
  /// Eight elements, with zeros beyond the edges.
  template <typename T>
  __device__ __forceinline__ Pack<T, 8> read(int line, int column) const {
    Pack<T, 8> eight{};
    if (line >= count || column >= width)
      return eight;
    const T *first =
        static_cast<const T *>(elements) + offset + (order ? order[line] : line) * leading + column;
    if (column + 8 <= width && reinterpret_cast<uintptr_t>(first) % 16 == 0)
      return gpipe::cuda::load<8>(first);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (column + i < width)
        eight[i] = first[i];
    return eight;
  }

  const void *elements;
  const int *order;
  gpipe_int offset, leading;
  int count, width;
  /// Whether the sum runs over the lines.
  bool isSummed;
};

/// Float32, for any type on any GPU. It transposes as it stores.
struct ScalarCore {
  using Tiles = tiles::ScalarTiles;
  using Element = float;
  static constexpr int kSide = 1;

  __device__ __forceinline__ static Pack<float, 8> read(const Lines &lines, gpipe_type type,
                                                        int line, int column) {
    if (type == GPIPE_F32)
      return lines.read<float>(line, column);
    return type == GPIPE_BF16 ? convert<float>(lines.read<__nv_bfloat16>(line, column))
                              : convert<float>(lines.read<__half>(line, column));
  }

  __device__ __forceinline__ static void put(Tiles::Tile &tile, bool isSummed, int line, int column,
                                             Pack<float, 8> eight) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      int row = isSummed ? column + i : line, at = isSummed ? line : column + i;
      tile[row][at / 4].at[at % 4] = eight[i];
    }
  }

  __device__ __forceinline__ static void multiply(Tiles::Share (&sums)[1][1],
                                                  const Tiles::Tile (&left)[1], bool,
                                                  const Tiles::Tile (&right)[1], bool, int rows,
                                                  int depth) {
#pragma unroll 1
    for (int quad = 0; Tiles::rowOf(0) < rows && 4 * quad < depth; ++quad)
#pragma unroll
      for (int e = 0; e < Tiles::kRows * Tiles::kColumns; ++e) {
        int i = e / Tiles::kColumns, j = e % Tiles::kColumns;
        Tiles::Quad<float> x = left[0][Tiles::rowOf(i)][quad],
                           y = right[0][Tiles::columnOf(j)][quad];
        for (int k = 0; k < 4; ++k)
          sums[0][0][i][j] += x.at[k] * y.at[k];
      }
  }
};

/// Two by two tiles on tensor cores, which transpose as they load.
template <typename T>
struct TensorCore {
  using Tiles = tiles::TensorTiles;
  using Element = T;
  static constexpr int kSide = 2;

  __device__ __forceinline__ static Pack<T, 8> read(const Lines &lines, gpipe_type, int line,
                                                    int column) {
    return lines.read<T>(line, column);
  }

  __device__ __forceinline__ static void put(Tiles::Tile &tile, bool, int line, int column,
                                             Pack<T, 8> eight) {
    Tiles::Eight bits;
    memcpy(&bits, &eight, sizeof bits);
    tile[line][column / 8] = bits;
  }

  __device__ __forceinline__ static Tiles::Fragment fragmentOf(const Tiles::Tile &tile,
                                                               bool isSummed, int first, int k) {
    if (!isSummed)
      return Tiles::loadFragment<false>(tile, first, k);
    Tiles::Fragment x = Tiles::loadFragment<true>(tile, k, first);
    return {{x[0], x[2], x[1], x[3]}};
  }

  __device__ __forceinline__ static void multiply(Tiles::Share (&sums)[2][2],
                                                  const Tiles::Tile (&left)[2], bool isLeftSummed,
                                                  const Tiles::Tile (&right)[2], bool isRightSummed,
                                                  int rows, int depth) {
#pragma unroll 1
    for (int k = 0; Tiles::firstRow() < rows && k < depth; k += 16) {
      Tiles::Fragment x[2]{fragmentOf(left[0], isLeftSummed, Tiles::firstRow(), k),
                           fragmentOf(left[1], isLeftSummed, Tiles::firstRow(), k)};
#pragma unroll
      for (int column = 0; column < 2 * kTile; column += 16) {
        Tiles::Fragment y = fragmentOf(right[column / kTile], isRightSummed, column % kTile, k);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          if (i * kTile + Tiles::firstRow() < rows) {
            Tiles::multiplyAdd<T>(sums[i][column / kTile], column % kTile / 4, x[i], y[0], y[2]);
            Tiles::multiplyAdd<T>(sums[i][column / kTile], column % kTile / 4 + 2, x[i], y[1],
                                  y[3]);
          }
      }
    }
  }
};

/// One block's part of the result: its operands, and its corner within its expert's.
struct Block {
  /// Returns false if it has none. Neighbours share the columns, and so often a matrix.
  __device__ __forceinline__ bool find(const Arguments &p, int side, int blocksDown) {
    int number = static_cast<int>(blockIdx.x % blocksDown), expert = 0;
    column = static_cast<int>(blockIdx.x / blocksDown) * side;
    auto blocksOf = [&](int group) {
      return ((p.isOuter ? p.m : p.starts[group + 1] - p.starts[group]) + side - 1) / side;
    };
    while (expert <= p.experts && number >= blocksOf(expert))
      number -= blocksOf(expert++);
    if (expert > p.experts)
      return false;
    row = number * side;
    const int *order = p.order + p.starts[expert];
    int count = p.starts[expert + 1] - p.starts[expert];
    if (p.isOuter) {
      a = {p.a, order, 0, p.m, count, p.m, true};
      b = {p.b, order, 0, p.n, count, p.n, true};
      c = {p.c, nullptr, gpipe_int{expert} * p.m * p.n, p.n, p.m, p.n};
    } else {
      a = {p.a, order, 0, p.k, count, p.k, false};
      b = {p.b,
           nullptr,
           p.offset + expert * p.matrixStride,
           p.leading,
           p.bTransposed ? p.n : p.k,
           p.bTransposed ? p.k : p.n,
           !p.bTransposed};
      c = {p.c, order, 0, p.n, count, p.n};
    }
    depth = p.isOuter ? count : (expert < p.experts ? p.k : 0);
    return depth > 0 || !p.accumulates;
  }

  Lines a, b, c;
  int row, column, depth;
};

__device__ __forceinline__ Pack<float, 8> readCodes(const Arguments &p, const Lines &b, int line,
                                                    int column) {
  if (line >= b.count || column >= b.width)
    return {};
  gpipe_int row = b.offset / b.leading + line;
  const QuantizedMatrix<8> &q = p.quantized;
  if (p.bits == 8)
    return q.read(row, column / 8);
  return QuantizedMatrix<4>{static_cast<const QuantizedMatrix<4>::Octet *>(p.b),
                            q.scales,
                            q.zeroPoints,
                            q.octets,
                            q.groupOctets,
                            q.groups}
      .read(row, column / 8);
}

/// Fills tiles with what lies from `first` on across the sum, and from `k` on along it.
template <typename Core, typename Read>
__device__ __forceinline__ void fill(typename Core::Tiles::Tile (&to)[Core::kSide],
                                     const Lines &from, int first, int k, Read read) {
  auto thread = static_cast<int>(threadIdx.x);
#pragma unroll 4
  for (int step = 0; step < Core::kSide * 4; ++step) {
    int across = first + step / 4 * kTile, line = thread / 8 + step % 4 * kThreads / 8,
        column = thread % 8 * 8;
    Core::put(to[step / 4], from.isSummed, line, column,
              read((from.isSummed ? k : across) + line, (from.isSummed ? across : k) + column));
  }
}

template <typename Core>
__global__ void __launch_bounds__(kThreads, 1) multiplyRouted(Arguments p, int blocksDown) {
  using Tiles = typename Core::Tiles;
  constexpr int kSide = Core::kSide;
  __shared__ typename Tiles::Tile left[kSide], right[kSide];
  Block block;
  if (!block.find(p, kSide * kTile, blocksDown))
    return;
  const Lines &a = block.a, &b = block.b, &c = block.c;
  typename Tiles::Share sums[kSide][kSide] = {};
  for (int k = 0; k < block.depth; k += kTile) {
    __syncthreads();
    fill<Core>(left, a, block.row, k, [&](int i, int j) { return Core::read(a, p.type, i, j); });
    if (p.bits > 0)
      fill<Core>(right, b, block.column, k, [&](int i, int j) {
        return convert<typename Core::Element>(readCodes(p, b, i, j));
      });
    else
      fill<Core>(right, b, block.column, k,
                 [&](int i, int j) { return Core::read(b, p.type, i, j); });
    __syncthreads();
    Core::multiply(sums, left, a.isSummed, right, b.isSummed, c.count - block.row,
                   tiles::withinTile(block.depth - k));
  }
  tiles::withElements(p.resultType, p.c, [&]<typename T>(T *result) {
#pragma unroll
    for (int i = 0; i < kSide * Tiles::kRows; ++i) {
      int row = block.row + i / Tiles::kRows * kTile + Tiles::rowOf(i % Tiles::kRows);
      if (row >= c.count)
        continue;
      T *line = result + c.offset + (c.order ? c.order[row] : row) * c.leading;
#pragma unroll
      for (int j = 0; j < kSide * Tiles::kColumns; ++j) {
        int column =
            block.column + j / Tiles::kColumns * kTile + Tiles::columnOf(j % Tiles::kColumns);
        float sum =
            sums[i / Tiles::kRows][j / Tiles::kColumns][i % Tiles::kRows][j % Tiles::kColumns];
        if (column < c.width)
          line[column] = T(p.accumulates ? float(line[column]) + sum : sum);
      }
    }
  });
}

template <typename Core>
Routine prepareOn(cudaStream_t stream, const gpipe_routine &routine, const char *method) {
  const gpipe_matmul &p = routine.matmul;
  auto blocksIn = [](gpipe_int size) { return (size - 1) / (Core::kSide * kTile) + 1; };
  // Each group of rows may end in a block that it does not fill.
  gpipe_int down =
      p.a_transposed ? p.experts * blocksIn(p.m) : std::min(blocksIn(p.m) + p.experts, p.m);
  Launch multiply(GPIPE_ENTRY(multiplyRouted<Core>), static_cast<unsigned>(down * blocksIn(p.n)),
                  kThreads, stream);
  auto group = loadKernel(groupRows, (p.experts + 1) * kBlockThreads, stream);
  auto run = [=, &routine](void *const *buffers, std::byte *workspace) {
    int *order = Buffer{workspace}, last = routine.operands.count - 1;
    auto rows = static_cast<int>(routedRowsOf(p)), blocksDown = static_cast<int>(down);
    group(Buffer{buffers[last - 1]}, order, rows, static_cast<int>(p.experts));
    Arguments own{.a = buffers[0],
                  .b = buffers[1],
                  .c = buffers[last],
                  .type = typeOfBuffer(routine, 0),
                  .resultType = typeOfResult(routine),
                  .quantized = p.b_bits > 0 ? matrixIn<8>(routine, buffers) : QuantizedMatrix<8>{},
                  .order = order,
                  .starts = order + rows,
                  .offset = p.b_offset,
                  .leading = p.b_leading,
                  .matrixStride = p.b_batch_strides[1],
                  .m = static_cast<int>(p.m),
                  .n = static_cast<int>(p.n),
                  .k = static_cast<int>(p.k),
                  .experts = static_cast<int>(p.experts),
                  .bits = static_cast<int>(p.b_bits),
                  .isOuter = p.a_transposed != 0,
                  .bTransposed = p.b_transposed != 0,
                  .accumulates = p.accumulate != 0};
    void *arguments[] = {&own, &blocksDown};
    multiply(arguments);
  };
  return {run, routingIntegers(p) * sizeof(int), method, 2};
}

} // namespace

Routine prepareRoutedMatmul(cudaStream_t stream, const gpipe_routine &routine) {
  gpipe_type type = typeOfBuffer(routine, 0);
  if (type == GPIPE_F32 || !hasTensorTiles())
    return prepareOn<ScalarCore>(stream, routine, "grouped by expert, in float32");
  return (type == GPIPE_BF16 ? prepareOn<TensorCore<__nv_bfloat16>>
                             : prepareOn<TensorCore<__half>>)(stream, routine,
                                                              "grouped by expert, on tensor cores");
}

} // namespace gpipe::runtime::cuda
