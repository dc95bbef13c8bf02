// GEMMs in float32. Weights, saved activations and sums have left the caches, so while
// one block multiplies, the next is fetched. For a weight's gradient oneDNN transposes `a` first,
// which a kernel that broadcasts its elements has no need of.

#pragma once

#include "cpu/simd/Simd.h"
#include "cpu/simd/Tiles.h"
#include "gpipe/contract/CpuBlocking.h"

namespace gpipe::runtime::cpu {
namespace {

constexpr gpipe_int kPanel = kTileVectors * kLanes;
/// The rows of a transposed `a` that are packed together. A narrow tile does too little work to
/// hide the fetch of a cache line that it shares with other tiles.
constexpr gpipe_int kSliver = kTileVectors > 2 ? kStrip : kTileRows;

/// Brings a block into the second cache, a few lines at a time.
class Prefetcher {
public:
  Prefetcher() = default;
  /// Over this many calls of `advance`.
  Prefetcher(const float *start, gpipe_int rows, gpipe_int columns, gpipe_int stride,
             gpipe_int calls)
      : row(start), rows(rows), columns(columns), stride(stride),
        linesEach(countOf(rows * countOf(columns, kLine), calls)) {}

  void advance() {
    for (gpipe_int line = 0; line < linesEach && rows > 0; ++line) {
      __builtin_prefetch(row + column, 0, 2);
      if (column += kLine; column >= columns) {
        column = 0;
        row += stride;
        --rows;
      }
    }
  }

private:
  const float *row = nullptr;
  gpipe_int rows = 0, columns = 0, stride = 0, linesEach = 0, column = 0;
};

/// Some rows and columns of a matrix, as it is stored.
struct Submatrix {
  Submatrix(const float *matrix, gpipe_int leading, Block rows, Block columns)
      : start(matrix + rows.first * leading + columns.first), leading(leading), rows(rows.count),
        columns(columns.count) {}

  Prefetcher prefetcher(gpipe_int calls) const { return {start, rows, columns, leading, calls}; }

  /// Copies it to rows of `Width`, which are filled up with zeros.
  template <gpipe_int Width>
  void pack(float *to) const {
    if (columns < Width)
      __builtin_memset(to, 0, sizeof(float) * rows * Width);
    for (gpipe_int row = 0; row < rows; ++row)
      if (columns < Width)
        __builtin_memcpy(to + row * Width, start + row * leading, sizeof(float) * columns);
      else if constexpr (Width % kLanes != 0)
        __builtin_memcpy(to + row * Width, start + row * leading, sizeof(float) * Width);
      else
#pragma GCC unroll 4
        for (gpipe_int column = 0; column < Width; column += kLanes)
          store(to + row * Width + column, load(start + row * leading + column));
  }

  /// Likewise, with its columns as the rows.
  template <gpipe_int Width>
  void packTransposed(float *to) const {
    if (rows < Width)
      __builtin_memset(to, 0, sizeof(float) * columns * Width);
    transpose(start, leading, rows, columns, to, Width);
  }

  const float *start;
  gpipe_int leading, rows, columns;
};

class Matmul {
public:
  Matmul(const MatmulCall &call, float *scratch)
      : call(call), strip(scratch), panels(scratch + kStrip * kSummed),
        deep(countOf(countOf(call.k, countOf(call.k, kSummed)), kLine) * kLine),
        wide(countOf(countOf(call.n, countOf(call.n, kPacked / deep / 64 * 64)), kPanel) * kPanel) {
  }

  void run() {
    forBlocks(0, call.n, wide, [&](Block columns) {
      forBlocks(0, call.k, deep, [&](Block summed) { multiplyBlock(summed, columns); });
    });
  }

private:
  static Block after(Block block, gpipe_int most, gpipe_int end) {
    gpipe_int first = block.first + block.count < end ? block.first + block.count : 0;
    return {first, least(most, end - first)};
  }

  Submatrix ofA(Block rows, Block summed) const {
    return call.aTransposed ? Submatrix(call.a, call.aLeading, summed, rows)
                            : Submatrix(call.a, call.aLeading, rows, summed);
  }

  Submatrix ofB(Block summed, Block columns) const {
    return call.bTransposed ? Submatrix(call.b, call.bLeading, columns, summed)
                            : Submatrix(call.b, call.bLeading, summed, columns);
  }

  void multiplyBlock(Block summed, Block columns) {
    forBlocks(0, columns.count, kPanel, [&](Block panel) {
      Submatrix b = ofB(summed, {columns.first + panel.first, panel.count});
      float *to = panels + panel.first * summed.count;
      call.bTransposed ? b.packTransposed<kPanel>(to) : b.pack<kPanel>(to);
    });
    Block nextSummed = after(summed, deep, call.k);
    Block nextColumns = nextSummed.first == 0 ? after(columns, wide, call.n) : columns;
    gpipe_int tiles = countOf(columns.count, kPanel) * (kStrip / kTileRows);
    // Any earlier, the next block of `b` would push this one out of the cache.
    gpipe_int fetchFrom = call.m > 4 * kStrip ? (call.m / kStrip - 4) * kStrip : 0;
    nextB = {};
    forBlocks(0, call.m, kStrip, [&](Block rows) {
      if (rows.first == fetchFrom && nextSummed.first + nextColumns.first > 0)
        nextB = ofB(nextSummed, nextColumns).prefetcher(tiles * (call.m - fetchFrom) / kStrip + 1);
      Block nextRows = after(rows, kStrip, call.m);
      nextA = ofA(nextRows, nextRows.first == 0 ? nextSummed : summed).prefetcher(tiles);
      multiplyStrip(rows, summed, columns);
    });
  }

  void multiplyStrip(Block rows, Block summed, Block columns) {
    Submatrix a = ofA(rows, summed);
    if (call.aTransposed)
      forBlocks(0, rows.count, kSliver, [&](Block sliver) {
        ofA({rows.first + sliver.first, sliver.count}, summed)
            .pack<kSliver>(strip + sliver.first * summed.count);
      });
    auto firstOf = [&](gpipe_int row) {
      return call.aTransposed ? strip + row / kSliver * kSliver * summed.count + row % kSliver
                              : a.start + row * a.leading;
    };
    forBlocks(0, columns.count, kPanel, [&](Block panel) {
      forBlocks(0, rows.count, kTileRows, [&](Block tile) {
        Gemm own{.depth = summed.count,
                 .a = firstOf(tile.first),
                 .aRow = call.aTransposed ? 1 : a.leading,
                 .aStep = call.aTransposed ? kSliver : 1,
                 .b = panels + panel.first * summed.count,
                 .bStep = kPanel,
                 .c = call.c + (rows.first + tile.first) * call.cLeading + columns.first +
                      panel.first,
                 .cRow = call.cLeading,
                 .adds = call.adds || summed.first > 0};
        Prefetcher(own.c, tile.count, panel.count, call.cLeading, 1).advance();
        nextA.advance();
        nextB.advance();
        if (panel.count % kLanes == 0)
          multiply(own, tile.count, panel.count / kLanes);
        else
          multiplyRagged(own, tile.count, panel.count);
      });
    });
  }

  static void multiplyRagged(Gemm gemm, gpipe_int rows, gpipe_int columns) {
    float whole[kTileRows * kPanel];
    Gemm own = gemm;
    own.c = whole;
    own.cRow = kPanel;
    own.adds = false;
    multiply(own, rows, vectorsFor(columns));
    for (gpipe_int row = 0; row < rows; ++row)
      for (gpipe_int column = 0; column < columns; ++column) {
        float &result = gemm.c[row * gemm.cRow + column];
        result = gemm.adds ? result + whole[row * kPanel + column] : whole[row * kPanel + column];
      }
  }

  const MatmulCall &call;
  float *strip, *panels;
  /// The size of a block of `b`.
  gpipe_int deep, wide;
  Prefetcher nextA, nextB;
};

void multiplyMatrices(const MatmulCall &call, float *scratch) { Matmul(call, scratch).run(); }

} // namespace
} // namespace gpipe::runtime::cpu
