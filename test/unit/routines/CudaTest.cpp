// What the CUDA routines do beyond the CPU's, on a GPU as under emulation.

#include "Cuda.h"
#include "cuda/routines/Routines.h"
#include "gpipe/contract/CudaLimits.h"

namespace gpipe::runtime::test {
namespace {

TEST(CudaRoutines, Epilogues) {
  Random random(1);
  for (const Case &call : epilogueCases(random))
    expectRightBy(call, run(call), "cuBLASLt", "epilogue");
}

TEST(CudaRoutines, EpilogueKernel) {
  Random random(2);
  auto inTwoSteps = [](cuda::Libraries &libraries, const gpipe_routine &routine) -> Routine {
    gpipe_routine plain = routine;
    plain.matmul.bias = plain.matmul.activation = 0;
    return cuda::inSequence(
        {cuda::prepareMatmul(libraries, plain), cuda::prepareEpilogue(libraries.stream, routine)},
        "two steps");
  };
  for (const Case &call : epilogueCases(random))
    EXPECT_TRUE(agrees(call, runOnCuda(call, {}, inTwoSteps)));
}

TEST(CudaRoutines, CommonLayersTakeTheLibrariesFastPaths) {
  Random random(3);
  for (gpipe_type type : kFloatTypes) {
    gpipe_matmul p = plainMatmul(64, 128, 64, false, /*bTransposed=*/true);
    p.bias = true;
    Case linear = matmulCase(random, p, type, type);
    expectRightBy(linear, run(linear), "cuBLASLt, fused epilogue");
    for (const gpipe_window &w : {plainWindow(2, 3, 16, 14, 7, 2), plainWindow(2, 16, 16, 8, 3, 1),
                                  plainWindow(2, 16, 32, 8, 1, 2)})
      for (gpipe_function function : kConvolutions) {
        Case call = convolutionCase(random, function, w, type);
        Outcome outcome = run(call);
        expectRightBy(call, outcome, "cuDNN");
        EXPECT_FALSE(outcome.method.ends_with("widened")) << call.description;
      }
  }
}

TEST(CudaRoutines, ConvolutionsWithABiasAndAReluKeepNan) {
  Random random(12);
  for (gpipe_type type : kFloatTypes)
    for (gpipe_window w : {plainWindow(2, 16, 16, 8, 3, 1), plainWindow(2, 16, 32, 8, 1, 2),
                           plainWindow(3, 5, 7, 6, 3, 2), plainWindow(4, 64, 64, 14, 1, 1),
                           plainWindow(2, 64, 64, 7, 3, 1), plainWindow(2, 12, 4, 9, 5, 1)}) {
      w.bias_relu = 1;
      Case call = convolutionCase(random, GPIPE_CONV, w, type);
      expectRightBy(call, run(call), "cuDNN", "epilogue");
    }
}

TEST(CudaRoutines, Fp8InEveryLayout) {
  if (cuda::currentCapability() < cuda::kFp8Capability)
    GTEST_SKIP() << "this GPU has no fp8";
  Random random(11);
  for (int trial = 0; trial < 24; ++trial) {
    gpipe_int unit = trial % 8 < 4 ? 8 : 1;
    gpipe_matmul p = plainMatmul(unit * pick(random, 1, 150 / unit), 16 * pick(random, 1, 9),
                                 unit * pick(random, 1, 150 / unit), trial & 1, trial & 2);
    p.a_offset = unit * pick(random, 0, 2);
    p.b_leading += unit * pick(random, 0, 2);
    p.fp8 = true;
    p.bias = trial < 8;
    p.accumulate = p.a_is_gradient = trial >= 16;
    p.b_is_gradient = !p.bias && !p.accumulate;
    Case call =
        matmulCase(random, p, GPIPE_BF16, p.accumulate || trial % 3 ? GPIPE_F32 : GPIPE_BF16);
    expectRightBy(call, run(call), "cuBLASLt, in fp8");
  }
}

TEST(CudaRoutines, PaddedGemms) {
  Random random(8);
  auto pad = [](cuda::Libraries &libraries, const gpipe_routine &routine) {
    return cuda::preparePaddedMatmul(libraries, routine).value();
  };
  for (int trial = 0; trial < 72; ++trial) {
    gpipe_type type = kFloatTypes[pick(random, 0, 2)];
    std::array<gpipe_int, 3> sizes{};
    for (gpipe_int &size : sizes)
      size = pick(random, 0, 1) ? 16 : pick(random, 1, 15);
    sizes[trial % 3] = pick(random, 600, 700);
    gpipe_matmul p = plainMatmul(sizes[0], sizes[1], sizes[2], trial / 3 % 2, trial / 6 % 2);
    p.a_offset = pick(random, 0, 1);
    p.b_leading += pick(random, 0, 1);
    p.accumulate = trial / 12 % 3 == 1;
    p.bias = trial / 12 % 3 == 2;
    Case call = matmulCase(random, p, type, p.accumulate ? GPIPE_F32 : type);
    // With the lower limit, most of them take several blocks.
    size_t limit = trial < 36 ? 1 << 20 : 24 << 10;
    Outcome outcome = runOnCuda(call, {.workspaceLimit = limit}, pad);
    expectRightBy(call, outcome, "cuBLASLt, padded");
    EXPECT_LE(outcome.workspaceBytes, limit) << call.description;
  }
}

TEST(CudaRoutines, OnlyLargeUnalignedGemmsOnTensorCoresArePadded) {
  auto methodOf = [](gpipe_int tokens, gpipe_int words, gpipe_type type) {
    std::array<gpipe_operand, 3> operands{
        {{type, bytesOfFloat(type) * tokens * 768, GPIPE_READS},
         {type, bytesOfFloat(type) * words * 768, GPIPE_READS},
         {type, bytesOfFloat(type) * tokens * words, GPIPE_WRITES}}};
    gpipe_routine logits{.function = GPIPE_MATMUL,
                         .matmul = plainMatmul(tokens, words, 768, false, /*bTransposed=*/true),
                         .operands = {operands.data(), 3}};
    return cuda::prepareMatmul(librariesWith({}), logits).method;
  };
  EXPECT_EQ(methodOf(8192, 50257, GPIPE_BF16), "cuBLASLt, padded");
  EXPECT_EQ(methodOf(8192, 50264, GPIPE_BF16), "cuBLASLt");
  EXPECT_EQ(methodOf(8192, 50257, GPIPE_F32), "cuBLASLt");
  EXPECT_EQ(methodOf(64, 50257, GPIPE_BF16), "cuBLASLt");
}

TEST(CudaRoutines, WidenedConvolutions) {
  Random random(4);
  auto widen = [](cuda::Libraries &libraries, const gpipe_routine &routine) {
    return cuda::prepareWidenedConvolution(libraries, routine).value();
  };
  for (gpipe_type type : {GPIPE_BF16, GPIPE_F16})
    for (const gpipe_window &w : {plainWindow(1, 3, 5, 7, 3, 1), plainWindow(2, 8, 16, 6, 3, 2)})
      for (gpipe_function function : kConvolutions) {
        Case call = convolutionCase(random, function, w, type);
        expectRightBy(call, runOnCuda(call, {}, widen), "cuDNN", "widened");
      }
}

TEST(CudaRoutines, DepthwiseConvolutions) {
  Random random(10);
  for (auto [size, stride] : {std::pair{3, 1}, {3, 2}, {5, 1}, {5, 2}, {7, 1}})
    for (gpipe_type type : kFloatTypes) {
      gpipe_int channels = pick(random, 2, 40);
      gpipe_window w = plainWindow(pick(random, 1, 3), channels, channels, 1, size, stride);
      w.groups = channels;
      for (int axis : {1, 2}) {
        w.padding[axis] = pick(random, 0, size);
        w.input[axis] = pick(random, size, 24);
      }
      setOutputExtents(w);
      // With the second limit, each thread of the filter's gradient takes several strips.
      for (size_t limit : {size_t{1} << 20, 2 * sizeof(float) * channels * size * size})
        for (gpipe_function function : kConvolutions) {
          Case call = convolutionCase(random, function, w, type);
          expectRightBy(call, runOnCuda(call, {.workspaceLimit = limit}), "depthwise");
        }
    }
}

TEST(CudaRoutines, DirectConvolutions) {
  Random random(5);
  auto direct = [](cuda::Libraries &libraries, const gpipe_routine &routine) {
    return cuda::prepareDirectConvolution(libraries.stream, routine);
  };
  for (gpipe_type type : kFloatTypes)
    for (int trial = 0; trial < 8; ++trial)
      for (gpipe_function function : kConvolutions) {
        Case call = convolutionCase(random, function, randomConvolution(random), type);
        EXPECT_TRUE(agrees(call, runOnCuda(call, {}, direct)));
      }
}

/// A GEMM and the three convolutions, in each type.
std::vector<Case> libraryCases(Random &random) {
  std::vector<Case> cases;
  for (gpipe_type type : kFloatTypes) {
    cases.push_back(matmulCase(random, plainMatmul(16, 24, 2048), type, type));
    for (gpipe_function function : kConvolutions)
      cases.push_back(convolutionCase(random, function, plainWindow(2, 8, 8, 6, 3, 1), type));
  }
  return cases;
}

TEST(CudaRoutines, LibrariesKeepWithinTheWorkspaceLimit) {
  Random random(6);
  for (const Case &call : libraryCases(random))
    for (size_t limit : {0, 5000}) {
      Outcome outcome = runOnCuda(call, {.workspaceLimit = limit});
      EXPECT_TRUE(agrees(call, outcome));
      EXPECT_LE(outcome.workspaceBytes, limit) << call.description;
    }
}

TEST(CudaRoutines, MaxPoolGradientTakesSamplesInGroupsThatFit) {
  Random random(9);
  gpipe_window w = plainWindow(5, 16, 16, 8, 3, 2);
  w.maximum = true;
  Case call = poolCase(random, GPIPE_POOL_GRAD, w, GPIPE_BF16);
  Outcome outcome = runOnCuda(call, {.workspaceLimit = 2048});
  EXPECT_TRUE(agrees(call, outcome));
  EXPECT_LE(outcome.workspaceBytes, 2048);
}

TEST(CudaRoutines, Autotuning) {
  Random random(7);
  for (const Case &call : libraryCases(random))
    EXPECT_TRUE(agrees(call, runOnCuda(call, {.autotune = true})));
}

} // namespace
} // namespace gpipe::runtime::test
