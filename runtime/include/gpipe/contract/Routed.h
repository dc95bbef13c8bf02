// The workspace of a routed GEMM, and how the CPU cuts one into blocks.

#pragma once

#include "gpipe/contract/CpuBlocking.h"
#include "gpipe/contract/Quantized.h"

namespace gpipe {

constexpr gpipe_int routedRowsOf(const gpipe_matmul &p) { return p.a_transposed ? p.k : p.m; }

/// The rows' numbers, grouped by expert and then those without one, and where each group starts.
constexpr gpipe_int routingIntegers(const gpipe_matmul &p) {
  return routedRowsOf(p) + p.experts + 3;
}

} // namespace gpipe

namespace gpipe::runtime::cpu {

/// A thread takes so many of an expert's rows at a time, for so many columns. It widens a matrix of
/// 16 bits in blocks of this depth.
inline constexpr gpipe_int kRoutedRows = 384, kRoutedColumns = 512, kRoutedDepth = 384;

/// For one thread, beside that of `multiplyMatrices`: copies of the rows of two tensors, and then
/// what widens the matrix.
constexpr gpipe_int routedScratchFloats(const gpipe_matmul &p, bool is16Bit) {
  gpipe_int rows = std::min(routedRowsOf(p), kRoutedRows);
  if (p.a_transposed)
    return rows * 2 * kRoutedColumns;
  gpipe_int widened = is16Bit ? kRoutedColumns * kRoutedDepth : 0;
  return rows * (p.k + p.n) + (p.b_bits > 0 ? quantizedScratchFloats(p) : widened) + kLine;
}

} // namespace gpipe::runtime::cpu
