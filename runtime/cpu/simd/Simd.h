// The hand-written kernels that need vector instructions. This folder is compiled once for each
// instruction set, and a program takes the one that it was compiled for.

#pragma once

#include "core/AttentionBuffers.h"
#include "core/CachedBuffers.h"
#include "gpipe/program.h"

namespace gpipe::runtime::cpu {

struct AttentionCall : AttentionBuffers {
  const gpipe_attention &shape;
};

struct CachedCall : CachedBuffers {
  const gpipe_attention &shape;
};

/// Neighbouring rows of a step, which have one slot.
struct CachedRows {
  gpipe_int first, count;
};

/// c = a b, or c += a b, where `a` has `m` rows of `k` unless it is transposed.
struct MatmulCall {
  gpipe_int m, n, k;
  const float *a, *b;
  float *c;
  gpipe_int aLeading, bLeading, cLeading;
  bool aTransposed, bTransposed, adds;
};

/// Floats of any type.
struct Vector {
  const void *elements;
  gpipe_type type;
};

/// c = a b, where `b` is quantised.
struct QuantizedCall {
  const gpipe_matmul &shape;
  const float *a;
  const unsigned char *codes;
  Vector scales, zeroPoints;
  float *c;
};

/// Channels last.
struct Image {
  float *pixels;
  gpipe_int height, width, channels;
};

struct WinogradCall {
  Image input, output;
  /// As [output channels, 3, 3, input channels], unless it `isTransposed` and flipped, as for the
  /// gradient of an input.
  float *filter;
  bool isTransposed;
  gpipe_int padTop, padLeft;
};

/// Tiles of the output, over all samples, and its channels.
struct WinogradPart {
  gpipe_int firstTile, endTile, firstChannel, endChannel;
};

/// One window of a max pool: the `pixels` of `input` that it covers, in order.
struct PoolWindow {
  const float *input;
  const int *pixels;
  gpipe_int count, channels;
};

/// The headers of `contract` have the sizes of their scratch memory.
struct SimdKernels {
  /// For one head of queries.
  void (*attend)(const AttentionCall &call, gpipe_int sample, gpipe_int head, float *scratch);
  /// For one head of keys, and all heads of queries that share it.
  void (*attendBack)(const AttentionCall &call, gpipe_int sample, gpipe_int keyHead,
                     float *scratch);
  /// Likewise, once the step's keys are in their pages.
  void (*attendCached)(const CachedCall &call, CachedRows rows, gpipe_int keyHead, float *scratch);
  void (*multiplyMatrices)(const MatmulCall &call, float *scratch);
  /// For the result's columns from `first`, a multiple of 8, up to `end`.
  void (*multiplyQuantized)(const QuantizedCall &call, gpipe_int first, gpipe_int end,
                            float *scratch);
  /// Says whether all its results are finite.
  bool (*convolve)(const WinogradCall &call, const WinogradPart &part, float *scratch);
  /// Writes the call's filter, from its input and the gradient of its output.
  void (*findFilterGradient)(const WinogradCall &call, const WinogradPart &part, float *scratch);
  /// These take the first `width` channels, which fill whole cache lines.
  void (*findMaxima)(const PoolWindow &window, gpipe_int width, float *maxima);
  /// Adds each channel's gradient to `result`, which is like the input, at its first maximum.
  void (*routeToMaxima)(const PoolWindow &window, gpipe_int width, const float *gradient,
                        float *result);
  void (*widen)(Vector from, gpipe_int first, gpipe_int count, float *to);
  void (*narrow)(const float *from, gpipe_int count, gpipe_type type, void *to);
};

extern const SimdKernels kAvx512Kernels, kAvx2Kernels, kPortableKernels;

} // namespace gpipe::runtime::cpu
