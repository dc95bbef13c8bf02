// GEMMs of matrices that are in the cache already, a tile of registers at a time.

#pragma once

#include "cpu/simd/Vector.h"

namespace gpipe::runtime::cpu {
namespace {

/// The sums, a row of `b` and an element of `a` fill the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int kUnrolled = 8 / kTileVectors;

/// A range along one axis.
struct Block {
  gpipe_int first, count;
};

/// Calls `visit` with blocks of at most `most` that cover the range.
template <typename Visit>
void forBlocks(gpipe_int first, gpipe_int end, gpipe_int most, Visit visit) {
  for (; first < end; first += most)
    visit(Block{first, least(most, end - first)});
}

/// c = a b, or c += a b. The rows of `b` and `c` are whole vectors, and `a` has any strides.
struct Gemm {
  gpipe_int depth;
  const float *a;
  gpipe_int aRow, aStep;
  const float *b;
  gpipe_int bStep;
  float *c;
  gpipe_int cRow;
  bool adds;
};

template <int Rows, int Vectors>
void multiplyTile(const Gemm &p, const float *a, const float *b, float *c) {
  Floats sums[Rows][Vectors] = {};
  gpipe_int aRow = p.aRow, aStep = p.aStep, bStep = p.bStep, cRow = p.cRow;
#pragma GCC unroll kUnrolled
  for (gpipe_int left = p.depth; left > 0; --left, a += aStep, b += bStep) {
    Floats across[Vectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector)
      across[vector] = load(b + vector * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector)
        sums[row][vector] += a[row * aRow] * across[vector];
  }
  bool adds = p.adds;
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      float *to = c + row * cRow + vector * kLanes;
      store(to, adds ? load(to) + sums[row][vector] : sums[row][vector]);
    }
}

/// Takes the rows in tiles of `Rows`, and what is left in a smaller one.
template <int Rows, int Vectors>
void multiplyColumn(const Gemm &p, gpipe_int rows, const float *a, const float *b, float *c) {
  for (; rows >= Rows; rows -= Rows, a += Rows * p.aRow, c += Rows * p.cRow)
    multiplyTile<Rows, Vectors>(p, a, b, c);
  if constexpr (Rows > 1)
    if (rows > 0)
      multiplyColumn<Rows - 1, Vectors>(p, rows, a, b, c);
}

template <int Vectors = kTileVectors>
void multiply(const Gemm &p, gpipe_int rows, gpipe_int vectors, gpipe_int column = 0) {
  for (; vectors >= Vectors; vectors -= Vectors, column += Vectors * kLanes)
    multiplyColumn<kTileRows, Vectors>(p, rows, p.a, p.b + column, p.c + column);
  if constexpr (Vectors > 1)
    if (vectors > 0)
      multiply<Vectors - 1>(p, rows, vectors, column);
}

} // namespace
} // namespace gpipe::runtime::cpu
