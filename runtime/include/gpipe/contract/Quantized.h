// How a matrix is held in 4 or 8 bits. docs/quantization.md describes the format.

#pragma once

#include "gpipe/program.h"

#include <algorithm>
#include <optional>
#include <string>

namespace gpipe {

/// A group has a multiple of so many codes, so that a word of 32 bits lies within one.
inline constexpr gpipe_int kGroupQuantum = 8;

/// The name of one of the tensors that hold a weight, such as "head.weight.int4.codes".
struct PartName {
  static constexpr const char *kCodes = "codes", *kScales = "scales", *kZeroPoints = "zero_points";
  /// The floats that those stand for.
  static constexpr const char *kValues = "values";

  std::string weight;
  int bits;
  /// Whether the parts hold the weight's transpose.
  bool isTransposed;
  std::string part;

  std::string text() const {
    return weight + ".int" + std::to_string(bits) + (isTransposed ? "_t." : ".") + part;
  }

  static std::optional<PartName> parse(const std::string &name) {
    std::string weight = name.substr(0, name.rfind(".int"));
    for (int bits : {4, 8})
      for (bool isTransposed : {false, true})
        for (const char *part : {kCodes, kScales, kZeroPoints, kValues})
          if (PartName each{weight, bits, isTransposed, part}; each.text() == name)
            return each;
    return std::nullopt;
  }
};

} // namespace gpipe

namespace gpipe::runtime::cpu {

/// Up to so many rows, a GEMM reads the codes directly. For more, it widens a tile at a time.
inline constexpr gpipe_int kMostDirectRows = 16, kWidenedColumns = 192, kWidenedDepth = 1024;

/// The scratch of either way, for one thread and beside that of `multiplyMatrices`.
constexpr gpipe_int quantizedScratchFloats(const gpipe_matmul &p) {
  constexpr gpipe_int kLongestChunk = 128, kSpare = 1024;
  gpipe_int depth = p.k + kLongestChunk, direct = (2 * std::min(p.m, kMostDirectRows) + 6) * depth;
  return std::max(direct, kWidenedColumns * kWidenedDepth) + kSpare;
}

/// Without instructions for bytes, a GEMM of them takes float32 copies of so long a part of its
/// sum at a time. Those hold it exactly.
inline constexpr gpipe_int kExactDepth = 512;

} // namespace gpipe::runtime::cpu

namespace gpipe::runtime::cuda {

/// Up to so many rows, a GEMM reads the codes directly. For more, it widens them in tiles of up to
/// so many bytes.
inline constexpr gpipe_int kMostDirectRows = 16, kWidenedBytes = 64 << 20;

/// The columns of the result that one such tile serves, with elements of `bytes`.
constexpr gpipe_int widenedColumns(const gpipe_matmul &p, gpipe_int bytes) {
  constexpr gpipe_int kQuantum = 128;
  gpipe_int tiles = (p.n * p.k * bytes + kWidenedBytes - 1) / kWidenedBytes;
  return std::min(p.n, (p.n + tiles * kQuantum - 1) / (tiles * kQuantum) * kQuantum);
}

} // namespace gpipe::runtime::cuda
