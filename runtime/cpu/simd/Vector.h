// Vectors as wide as the instruction set that this file is compiled for.
//
// All of this has internal linkage, and calls no inline function from elsewhere: the linker would
// keep one copy of that, perhaps with instructions that the processor lacks.

#pragma once

#include "gpipe/program.h"

namespace gpipe::runtime::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Integers = int __attribute__((vector_size(4 * kLanes)));
using Words = unsigned __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

constexpr gpipe_int least(gpipe_int a, gpipe_int b) { return a < b ? a : b; }
constexpr gpipe_int greatest(gpipe_int a, gpipe_int b) { return a > b ? a : b; }
constexpr gpipe_int vectorsFor(gpipe_int count) { return (count + kLanes - 1) / kLanes; }

inline Floats load(const float *from) {
  Floats vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}
inline void store(float *to, Floats vector) { __builtin_memcpy(to, &vector, sizeof vector); }
inline Floats splat(float value) { return value - Floats{}; }

inline Integers laneNumbers() {
  Integers numbers;
  for (int lane = 0; lane < kLanes; ++lane)
    numbers[lane] = lane;
  return numbers;
}

inline bool isAll(Integers truths) {
  int all = -1;
#pragma omp simd reduction(& : all)
  for (int lane = 0; lane < kLanes; ++lane)
    all &= truths[lane];
  return all != 0;
}

inline float sumOfLanes(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  __builtin_memcpy(parts, &x, sizeof x);
  for (int width = kLanes / 8; width > 0; width /= 2)
    for (int part = 0; part < width; ++part)
      parts[part] += parts[part + width];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

/// Within two units in the last place, for `x` up to 88. Results that would be subnormal are 0.
inline Floats exponential(Floats x) {
  constexpr float kSmallest = -87.3F, kLog2e = 1.44269504F;
  // The logarithm of 2 in two parts, the first of which multiplies exactly.
  constexpr float kLn2High = 0.693359375F, kLn2Low = -2.12194440e-4F;
  // Adding this rounds to a whole number, which then stands in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  Floats biased = x * kLog2e + kRounder, whole = biased - kRounder;
  Floats r = x - whole * kLn2High - whole * kLn2Low;
  Floats series = splat(1.0F / 5040);
#pragma GCC unroll 8
  for (float coefficient : kTaylor)
    series = series * r + coefficient;
  auto power = reinterpret_cast<Floats>(reinterpret_cast<Integers>(biased) << 23);
  return x < kSmallest ? Floats{} : series * power;
}

/// Near zero, a convergent of Lambert's continued fraction keeps the digits that 1 - e would lose.
inline Floats hyperbolicTangent(Floats x) {
  Floats square = x * x, e = exponential(x < 0 ? 2 * x : -2 * x);
  Floats above = x * (135135 + square * (17325 + square * (378 + square)));
  Floats below = 135135 + square * (62370 + square * (3150 + 28 * square));
  return (square < 1 ? above : (x < 0 ? e - 1 : 1 - e)) / (square < 1 ? below : 1 + e);
}

/// The lanes of the first or the second halves of `a` and `b`, in turn.
template <int Half>
inline Floats interleave(Floats a, Floats b) {
  constexpr int kFirst = Half * kLanes / 2;
#define GPIPE_PAIR(i) kFirst + (i), kLanes + kFirst + (i)
#if defined(__AVX512F__)
  return __builtin_shufflevector(a, b, GPIPE_PAIR(0), GPIPE_PAIR(1), GPIPE_PAIR(2), GPIPE_PAIR(3),
                                 GPIPE_PAIR(4), GPIPE_PAIR(5), GPIPE_PAIR(6), GPIPE_PAIR(7));
#elif defined(__AVX2__)
  return __builtin_shufflevector(a, b, GPIPE_PAIR(0), GPIPE_PAIR(1), GPIPE_PAIR(2), GPIPE_PAIR(3));
#else
  return __builtin_shufflevector(a, b, GPIPE_PAIR(0), GPIPE_PAIR(1));
#endif
#undef GPIPE_PAIR
}

/// Each round of interleaving moves one bit of the row's number into the lane's.
inline void transposeSquare(const float *from, gpipe_int fromRow, float *to, gpipe_int toRow) {
  Floats rows[kLanes], next[kLanes];
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row)
    rows[row] = load(from + row * fromRow);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
#pragma GCC unroll 8
    for (int row = 0; row < kLanes / 2; ++row) {
      next[2 * row] = interleave<0>(rows[row], rows[row + kLanes / 2]);
      next[2 * row + 1] = interleave<1>(rows[row], rows[row + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row)
      rows[row] = next[row];
  }
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row)
    store(to + row * toRow, rows[row]);
}

/// `from` has `rows` by `columns`, and both matrices have the given distance between rows.
inline void transpose(const float *from, gpipe_int fromRow, gpipe_int rows, gpipe_int columns,
                      float *to, gpipe_int toRow) {
  gpipe_int wholeRows = rows / kLanes * kLanes, wholeColumns = columns / kLanes * kLanes;
  for (gpipe_int row = 0; row < wholeRows; row += kLanes)
    for (gpipe_int column = 0; column < wholeColumns; column += kLanes)
      transposeSquare(from + row * fromRow + column, fromRow, to + column * toRow + row, toRow);
  for (gpipe_int row = 0; row < rows; ++row)
    for (gpipe_int column = row < wholeRows ? wholeColumns : 0; column < columns; ++column)
      to[column * toRow + row] = from[row * fromRow + column];
}

} // namespace
} // namespace gpipe::runtime::cpu
