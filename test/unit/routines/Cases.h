// Seeded calls of each routine, with what their definitions give in double precision.

#pragma once

#include "gpipe/program.h"

#include <array>
#include <cstddef>
#include <gtest/gtest.h>
#include <random>
#include <string>
#include <vector>

namespace gpipe::runtime::test {

using Random = std::mt19937_64;

inline constexpr std::array kFloatTypes{GPIPE_F32, GPIPE_BF16, GPIPE_F16};
inline constexpr std::array kConvolutions{GPIPE_CONV, GPIPE_CONV_INPUT_GRAD,
                                          GPIPE_CONV_FILTER_GRAD};

struct Tensor {
  gpipe_type type;
  gpipe_use use;
  std::vector<std::byte> bytes;

  std::vector<double> values() const;
};

struct Case {
  gpipe_routine parameters;
  /// The result is last.
  std::vector<Tensor> tensors;
  std::vector<double> expected, tolerances;
  std::string description;

  /// The routine, whose list of operands is kept in `operands`.
  gpipe_routine describe(std::vector<gpipe_operand> &operands) const;
};

struct Outcome {
  Tensor result;
  std::string method;
  size_t workspaceBytes;
  bool badIndex;
};

/// Each target's tests define this.
Outcome run(const Case &call);

testing::AssertionResult agrees(const Case &call, const Outcome &outcome);

/// From `least` to `most`, inclusive.
gpipe_int pick(Random &random, gpipe_int least, gpipe_int most);

/// One GEMM of matrices that fill their buffers.
gpipe_matmul plainMatmul(gpipe_int m, gpipe_int n, gpipe_int k, bool aTransposed = false,
                         bool bTransposed = false);
/// With batches, offsets, gaps and transposes, but no epilogue.
gpipe_matmul randomMatmul(Random &random);

/// From its other fields.
void setOutputExtents(gpipe_window &w);
/// Square, 2-D, and padded by half its size.
gpipe_window plainWindow(gpipe_int samples, gpipe_int inputs, gpipe_int outputs, gpipe_int extent,
                         gpipe_int size, gpipe_int stride);
/// Of one to three axes, with strides, dilations and padding.
gpipe_window randomWindow(Random &random, gpipe_int inputs, gpipe_int outputs, gpipe_int groups);
/// Dense, grouped or depthwise.
gpipe_window randomConvolution(Random &random);

Case matmulCase(Random &random, const gpipe_matmul &p, gpipe_type inputs, gpipe_type result);
/// `p` is a plain one, with `b_bits` and `b_group`.
Case quantizedCase(Random &random, const gpipe_matmul &p, gpipe_type inputs, gpipe_type scaleType);
Case byteMatmulCase(Random &random, const gpipe_matmul &p);
Case convolutionCase(Random &random, gpipe_function function, const gpipe_window &w,
                     gpipe_type type);
/// Its inputs take few values, so that maxima tie.
Case poolCase(Random &random, gpipe_function function, const gpipe_window &w, gpipe_type type);
/// An index out of range contributes nothing to what is expected.
Case lookupCase(Random &random, gpipe_function function, gpipe_lookup lookup,
                const std::vector<int64_t> &indices, gpipe_type type);

} // namespace gpipe::runtime::test
