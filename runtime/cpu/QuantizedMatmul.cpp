// GEMMs with a quantised matrix, and those of bytes where oneDNN has none that is exact.

#include "cpu/Instructions.h"
#include "cpu/Routines.h"
#include "gpipe/contract/Quantized.h"

#include <omp.h>

namespace gpipe::runtime::cpu {
namespace {

/// Threads take ranges of the result's columns, so their number does not change its bits. A lone
/// thread halves a large GEMM, so that a waiting rank can help.
int countParts(const gpipe_matmul &p, size_t partBytes, size_t workspaceLimit) {
  constexpr gpipe_int kFewestWeights = 1 << 15, kFewestToHalve = 16 << 20;
  gpipe_int threads = omp_get_max_threads();
  gpipe_int parts = threads > 1 ? std::min(threads, p.n * p.k / kFewestWeights)
                                : 1 + (p.m * p.n * p.k >= kFewestToHalve);
  return static_cast<int>(std::max<size_t>(std::min<size_t>(parts, workspaceLimit / partBytes), 1));
}

/// Where a part starts. Sixteen columns are whole groups of 8, and a cache line of the result.
gpipe_int firstColumn(const gpipe_matmul &p, int part, int parts) {
  return std::min(p.n, (p.n * part / parts + kLine - 1) / kLine * kLine);
}

template <typename Byte>
void widenBytes(const Byte *from, gpipe_int rows, gpipe_int columns, gpipe_int rowStride,
                gpipe_int columnStride, float *to) {
  for (gpipe_int row = 0; row < rows; ++row)
    for (gpipe_int column = 0; column < columns; ++column)
      *to++ = from[row * rowStride + column * columnStride];
}

constexpr gpipe_int kSide = 192, kOperandFloats = kSide * kExactDepth;

/// A tile of the result of one pair of matrices, from its first row and column.
void multiplyTileOfBytes(const gpipe_matmul &p, const uint8_t *a, const int8_t *b, int32_t *c,
                         gpipe_int row, gpipe_int column, float *scratch) {
  float *left = scratch, *right = left + kOperandFloats, *sums = right + kOperandFloats;
  gpipe_int rows = std::min(kSide, p.m - row), columns = std::min(kSide, p.n - column);
  gpipe_int aDown = p.a_transposed ? 1 : p.a_leading, aAcross = p.a_transposed ? p.a_leading : 1;
  gpipe_int bDown = p.b_transposed ? 1 : p.b_leading, bAcross = p.b_transposed ? p.b_leading : 1;
  for (gpipe_int inner = 0; inner < p.k; inner += kExactDepth) {
    gpipe_int depth = std::min(kExactDepth, p.k - inner);
    widenBytes(a + row * aDown + inner * aAcross, rows, depth, aDown, aAcross, left);
    widenBytes(b + inner * bDown + column * bAcross, depth, columns, bDown, bAcross, right);
    simdKernels().multiplyMatrices(
        {rows, columns, depth, left, right, sums, depth, columns, columns}, sums + kSide * kSide);
    for (gpipe_int i = 0; i < rows; ++i)
      for (gpipe_int j = 0; j < columns; ++j) {
        int32_t &sum = c[(row + i) * p.n + column + j];
        sum = static_cast<int32_t>(static_cast<uint32_t>(inner > 0 ? sum : 0) +
                                   static_cast<int32_t>(sums[i * columns + j]));
      }
  }
}

} // namespace

Routine prepareQuantizedMatmul(const gpipe_routine &routine, Exchange &exchange,
                               size_t workspaceLimit) {
  const gpipe_matmul &p = routine.matmul;
  // Only the rows and the result are widened whole.
  std::vector<gpipe_operand> ends(routine.operands.items,
                                  routine.operands.items + routine.operands.count);
  std::fill(ends.begin() + 1, ends.end() - 1, gpipe_operand{GPIPE_F32, 0, GPIPE_READS});
  gpipe_routine outer = routine;
  outer.operands.items = ends.data();

  size_t partBytes =
      alignedPart(sizeof(float) * (kMatmulScratchFloats + quantizedScratchFloats(p)));
  int parts =
      countParts(p, partBytes, workspaceLimit - std::min(workspaceLimit, widenedBytes(outer)));
  auto run = [=, &routine, &exchange](void *const *buffers, std::byte *workspace) {
    QuantizedCall call{routine.matmul,
                       Buffer{buffers[0]},
                       Buffer{buffers[1]},
                       {buffers[2], typeOfBuffer(routine, 2)},
                       {buffers[3], typeOfBuffer(routine, 3)},
                       Buffer{buffers[routine.operands.count - 1]}};
    auto runPart = [&](int part) {
      simdKernels().multiplyQuantized(call, firstColumn(p, part, parts),
                                      firstColumn(p, part + 1, parts),
                                      Buffer{workspace + part * partBytes});
    };
    runParts(parts, exchange, std::cref(runPart));
  };
  bool isDirect = p.m <= kMostDirectRows && p.b_transposed;
  return widened(outer, {run, parts * partBytes, isDirect ? "on the codes" : "on widened tiles"},
                 prepareConversion);
}

Routine prepareBytesInFloats(const gpipe_matmul &p, Exchange &exchange, size_t workspaceLimit) {
  size_t partBytes =
      alignedPart(sizeof(float) * (2 * kOperandFloats + kSide * kSide + kMatmulScratchFloats));
  gpipe_int down = countOf(p.m, kSide), across = countOf(p.n, kSide);
  gpipe_int tiles = p.batch[0] * p.batch[1] * down * across;
  int parts = countParts(p, partBytes, workspaceLimit);
  auto run = [=, &exchange](void *const *buffers, std::byte *workspace) {
    auto runPart = [&](int part) {
      for (gpipe_int tile = tiles * part / parts; tile < tiles * (part + 1) / parts; ++tile) {
        gpipe_int matrix = tile / across / down;
        auto offsetOf = [&](const gpipe_int *strides) {
          return matrix / p.batch[1] * strides[0] + matrix % p.batch[1] * strides[1];
        };
        multiplyTileOfBytes(
            p, static_cast<uint8_t *>(buffers[0]) + p.a_offset + offsetOf(p.a_batch_strides),
            static_cast<int8_t *>(buffers[1]) + p.b_offset + offsetOf(p.b_batch_strides),
            static_cast<int32_t *>(buffers[2]) + matrix * p.m * p.n, tile / across % down * kSide,
            tile % across * kSide, Buffer{workspace + part * partBytes});
      }
    };
    runParts(parts, exchange, std::cref(runPart));
  };
  return {run, parts * partBytes, "in float32"};
}

} // namespace gpipe::runtime::cpu
