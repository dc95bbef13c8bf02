// What every target's routines must compute.

#include "Cases.h"

#include <algorithm>

namespace gpipe::runtime::test {
namespace {

void expectRight(const Case &call) {
  Outcome outcome = run(call);
  EXPECT_TRUE(agrees(call, outcome));
  EXPECT_FALSE(outcome.badIndex) << call.description;
}

std::vector<int64_t> randomIndices(Random &random, gpipe_int count, gpipe_int entries) {
  std::vector<int64_t> indices(count);
  std::ranges::generate(indices, [&] { return pick(random, -entries, entries - 1); });
  return indices;
}

TEST(Routines, Matmul) {
  Random random(1);
  for (gpipe_type type : kFloatTypes)
    for (int trial = 0; trial < 40; ++trial) {
      gpipe_matmul p = randomMatmul(random);
      gpipe_type result = trial % 2 ? GPIPE_F32 : type;
      p.accumulate = result == GPIPE_F32 && pick(random, 0, 1);
      p.tf32 = type == GPIPE_F32 && trial % 3 == 0;
      expectRight(matmulCase(random, p, type, result));
    }
}

/// Few rows and many, in both directions, with sums that end inside a vector and span several
/// tiles.
TEST(Routines, QuantizedMatmul) {
  Random random(11);
  for (int trial = 0; trial < 48; ++trial) {
    gpipe_int group = 8 * pick(random, 1, 17), length = group * pick(random, 1, trial % 8 ? 4 : 12);
    gpipe_int rows = pick(random, 1, trial % 5 ? 40 : 230), m = trial % 4 ? pick(random, 1, 16) : 1;
    bool transposed = trial % 6 != 1;
    gpipe_matmul p = plainMatmul(trial % 3 ? m : m + 16, transposed ? rows : length,
                                 transposed ? length : rows, false, transposed);
    p.b_bits = 4 << pick(random, 0, 1);
    p.b_group = group;
    p.b_zero_points = pick(random, 0, 1);
    gpipe_type inputs = kFloatTypes[pick(random, 0, 2)];
    expectRight(quantizedCase(random, p, inputs, kFloatTypes[pick(random, 0, 2)]));
  }
}

/// Groups of whole 16 bytes, with sums that some warps have no part of.
TEST(Routines, QuantizedMatmulOfFewRowsIn16Bits) {
  Random random(12);
  for (int trial = 0; trial < 16; ++trial) {
    gpipe_int group = 32 * pick(random, 1, 4), columns = pick(random, 1, 50);
    gpipe_matmul p = plainMatmul(pick(random, 1, 16), columns,
                                 group * pick(random, 1, trial < 8 ? 4 : 40), false, true);
    p.b_bits = 4 << trial % 2;
    p.b_group = group;
    p.b_zero_points = pick(random, 0, 1);
    expectRight(quantizedCase(random, p, trial % 3 ? GPIPE_BF16 : GPIPE_F16,
                              kFloatTypes[pick(random, 0, 2)]));
  }
}

TEST(Routines, MatmulOfBytes) {
  Random random(12);
  for (int trial = 0; trial < 20; ++trial)
    expectRight(byteMatmulCase(random, randomMatmul(random)));
  expectRight(byteMatmulCase(random, plainMatmul(70, 200, 600)));
}

/// The logits of a tied embedding, and their two gradients.
TEST(Routines, MatmulWithAnOddVocabulary) {
  Random random(2);
  for (gpipe_type type : kFloatTypes)
    for (gpipe_int words : {251, 50257}) {
      gpipe_matmul weightGrad = plainMatmul(words, 8, 6, /*aTransposed=*/true);
      weightGrad.accumulate = true;
      expectRight(matmulCase(random, plainMatmul(6, words, 8, false, true), type, type));
      expectRight(matmulCase(random, plainMatmul(6, 8, words), type, type));
      expectRight(matmulCase(random, weightGrad, type, GPIPE_F32));
    }
}

TEST(Routines, MatmulOfLargeMatrices) {
  Random random(3);
  for (gpipe_type type : {GPIPE_F32, GPIPE_BF16})
    expectRight(matmulCase(random, plainMatmul(256, 264, 256, type == GPIPE_F32), type, type));
}

TEST(Routines, MatmulOfMoreMatricesThanAGridHasLayers) {
  Random random(4);
  gpipe_matmul p = plainMatmul(2, 1, 3);
  p.batch[1] = 65540;
  p.a_batch_strides[1] = 6;
  p.b_batch_strides[1] = 3;
  expectRight(matmulCase(random, p, GPIPE_F32, GPIPE_F32));
}

TEST(Routines, Convolutions) {
  Random random(5);
  for (gpipe_type type : kFloatTypes)
    for (int trial = 0; trial < 24; ++trial) {
      gpipe_window w = trial == 0 ? plainWindow(2, 3, 16, 16, 7, 2) : randomConvolution(random);
      w.tf32 = type == GPIPE_F32 && trial % 3 == 1;
      for (gpipe_function function : kConvolutions)
        expectRight(convolutionCase(random, function, w, type));
    }
}

TEST(Routines, Pools) {
  Random random(6);
  for (gpipe_type type : kFloatTypes)
    for (gpipe_int channels : {1, 4, 6, 8, 40})
      for (int trial = 0; trial < 6; ++trial) {
        gpipe_window w = randomWindow(random, channels, channels, 1);
        w.maximum = trial % 3 != 0;
        expectRight(poolCase(random, GPIPE_POOL, w, type));
        expectRight(poolCase(random, GPIPE_POOL_GRAD, w, type));
      }
}

TEST(Routines, MaxPoolWithMoreTapsThanAByteCounts) {
  Random random(6);
  gpipe_window w = plainWindow(2, 8, 8, 20, 17, 3);
  w.maximum = true;
  Case call = poolCase(random, GPIPE_POOL_GRAD, w, GPIPE_F32);
  expectRight(call);
}

TEST(Routines, Gather) {
  Random random(7);
  for (gpipe_type type : {GPIPE_F32, GPIPE_BF16, GPIPE_F16, GPIPE_I64, GPIPE_I32, GPIPE_I1})
    for (gpipe_int inner : {1, 2, 3, 4, 8, 48}) {
      gpipe_lookup lookup{
          .outer = pick(random, 1, 3), .entries = pick(random, 1, 20), .inner = inner};
      expectRight(lookupCase(random, GPIPE_GATHER, lookup,
                             randomIndices(random, pick(random, 1, 50), lookup.entries), type));
    }
}

TEST(Routines, ScatterAdd) {
  Random random(8);
  for (gpipe_type type : kFloatTypes)
    for (gpipe_int count : {1, 31, 32, 33, 64, 200, 1025})
      for (gpipe_int entries : {1, 3, 300}) {
        gpipe_lookup lookup{.outer = pick(random, 1, 2),
                            .entries = entries,
                            .inner = std::array{1, 3, 8, 16}[pick(random, 0, 3)],
                            .accumulate = pick(random, 0, 1)};
        expectRight(lookupCase(random, GPIPE_SCATTER_ADD, lookup,
                               randomIndices(random, count, entries), type));
      }
}

TEST(Routines, ScatterAddOfTextThatIsMostlyPadding) {
  Random random(9);
  std::vector<int64_t> tokens = randomIndices(random, 33000, 5000);
  for (int64_t &token : tokens)
    token = pick(random, 0, 3) ? 77 : token;
  expectRight(lookupCase(random, GPIPE_SCATTER_ADD, {.outer = 1, .entries = 5000, .inner = 8},
                         tokens, GPIPE_BF16));
}

TEST(Routines, LookupsFlagIndicesOutOfRange) {
  Random random(10);
  for (gpipe_function function : {GPIPE_GATHER, GPIPE_SCATTER_ADD})
    for (int64_t bad : {int64_t{5}, int64_t{-6}, int64_t{1} << 62U, INT64_MIN}) {
      std::vector<int64_t> indices = randomIndices(random, 100, 5);
      std::fill_n(indices.begin() + 3, bad == 5 ? 1 : 80, bad);
      gpipe_lookup lookup{.outer = 2, .entries = 5, .inner = 4};
      EXPECT_TRUE(run(lookupCase(random, function, lookup, indices, GPIPE_F32)).badIndex) << bad;
    }
}

} // namespace
} // namespace gpipe::runtime::test
