#include "Cost/Gpu/GpuModel.h"
#include "Cost/Workload.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace gpipe {
namespace {

Device gpu(const char *name) { return findGpu(name).value(); }

MatmulWork cube(int64_t side, Arithmetic arithmetic) {
  return {.m = side, .n = side, .k = side, .arithmetic = arithmetic};
}

// The kit measured these on an H100 that is not among the fit's measurements.
TEST(GpuModel, MatchesTheRatesOfARealH100) {
  auto tflops = [](Arithmetic arithmetic) {
    Device device = gpu("H100");
    GpuModel burst(device.gpu, coefficientsOf(device.gpu.like));
    return 2e-6 * std::pow(8192, 3) / burst.timeUs(cube(8192, arithmetic));
  };
  EXPECT_NEAR(tflops(Arithmetic::Bf16), 784, 0.13 * 784);
  EXPECT_NEAR(tflops(Arithmetic::F32), 51.5, 0.13 * 51.5);
  KernelWork copy{.points = 1 << 28, .bytesRead = 1 << 30, .bytesWritten = 1 << 30};
  EXPECT_NEAR(2e-3 * (1 << 30) / predictUs(copy, gpu("H100")), 3008, 0.13 * 3008);
}

TEST(GpuModel, AStepSlowsOnlyWhatDrawsFullPower) {
  Device device = gpu("H100");
  GpuModel burst(device.gpu, coefficientsOf(device.gpu.like));
  auto slowdown = [&](int64_t side) {
    return predictUs(cube(side, Arithmetic::Bf16), device) /
           burst.timeUs(cube(side, Arithmetic::Bf16));
  };
  EXPECT_GT(slowdown(8192), 1.1);
  EXPECT_LT(slowdown(256), 1.01);
}

TEST(GpuModel, NeverBeatsTheDataSheet) {
  std::mt19937 random(1);
  auto size = [&](double bits) {
    return static_cast<int64_t>(std::exp2(std::uniform_real_distribution(0.0, bits)(random)));
  };
  Device bare{.gpu = {.sms = 1, .f32Tflops = 1, .bf16Tflops = 4, .memoryGbPerS = 100}};
  for (const Device &device : {gpu("P4"), gpu("T4"), gpu("A100"), gpu("L40S"), gpu("H100"),
                               gpu("B200"), gpu("RTXPRO6000"), gpu("4090"), bare})
    for (int trial = 0; trial < 300; ++trial) {
      auto arithmetic = static_cast<Arithmetic>(trial % 4);
      const GpuSheet &sheet = device.gpu;
      double peak = std::max(sheet.f32Tflops, std::array{0.0, sheet.tf32Tflops, sheet.bf16Tflops,
                                                         sheet.f16Tflops}[trial % 4]);
      int64_t side = size(8), points = size(30), groups = size(1.5), depth = size(8);
      for (const Workload &workload : std::initializer_list<Workload>{
               MatmulWork{size(16), size(16), size(16), size(3), 1, false, false, false,
                          arithmetic},
               ConvolutionWork{static_cast<ConvolutionWork::Pass>(trial % 3),
                               size(6),
                               groups * size(9),
                               groups * size(9),
                               groups,
                               {1, side, side},
                               {1, side, side},
                               {1, 1, 5},
                               {1, 1, 1},
                               arithmetic},
               AttentionWork{size(5), 8, 2, size(13), size(13), depth, depth, trial % 3 == 0, false,
                             false, arithmetic},
               KernelWork{points * side, side, 2, trial % 2 == 0, 4.0 * points * side,
                          4.0 * points},
               PoolWork{trial % 2 == 0, true, 4, 4 * points, points, arithmetic},
               LookupWork{trial % 2 == 0, false, size(20), size(14), size(32)}}) {
        double us = predictUs(workload, device), bytes = compulsoryBytes(workload);
        ASSERT_TRUE(std::isfinite(us) && us > 0.5) << device.name << " " << workload.index();
        EXPECT_GE(us, contractionFlops(workload) / (1.0001e6 * peak)) << device.name;
        if (bytes > 8 * sheet.l2Mib * (1 << 20)) {
          EXPECT_GE(us, bytes / (1.1e3 * sheet.memoryGbPerS))
              << device.name << " " << workload.index();
        }
      }
    }
}

TEST(GpuModel, APrecisionWithoutTensorCoresRunsAtTheRateOfFloat32) {
  Device v100 = gpu("V100");
  double plain = predictUs(cube(4096, Arithmetic::F32), v100);
  EXPECT_EQ(predictUs(cube(4096, Arithmetic::Tf32), v100), plain);
  EXPECT_NEAR(predictUs(cube(4096, Arithmetic::Bf16), v100), plain, 0.15 * plain);
  EXPECT_LT(predictUs(cube(4096, Arithmetic::F16), v100), plain / 4);
  EXPECT_FALSE(hasTensorCores(gpu("P100").gpu, Arithmetic::F16));
}

TEST(GpuModel, KnowsWhichAttentionGoesWithoutCudnn) {
  auto timeOf = [](int64_t length, bool trains) {
    return predictUs(AttentionWork{64, 12, 12, length, length, 64, 64, false, false,
                                   /*biased=*/true, Arithmetic::Bf16, trains},
                     gpu("H100"));
  };
  EXPECT_GT(timeOf(511, true), 1.25 * timeOf(512, true));
  EXPECT_LE(timeOf(511, false), timeOf(512, false));
}

// On an H100, a step took 7% longer in four micro-batches than in one.
TEST(GpuModel, DoesNotFavourAWeightsGradientInPieces) {
  auto timeOf = [](int64_t rows, bool accumulates) {
    return predictUs(
        MatmulWork{4096, 14336, rows, 1, 1, true, false, accumulates, Arithmetic::Bf16},
        gpu("H100"));
  };
  EXPECT_GT(4 * timeOf(2048, true), 1.15 * timeOf(8192, true));
  EXPECT_GT(timeOf(2048, true), timeOf(2048, false));
}

TEST(GpuModel, ChargesForWhatARooflineMisses) {
  Device a100 = gpu("A100");
  auto product = [&](int64_t m, int64_t n, int64_t k) {
    return predictUs(MatmulWork{.m = m, .n = n, .k = k, .arithmetic = Arithmetic::Bf16}, a100);
  };
  EXPECT_GT(product(4096, 4095, 512), 1.2 * product(4096, 4096, 512));
  // A long sum into one tile is split among SMs, though not for free.
  EXPECT_LT(product(128, 128, 1 << 16), product(128 * 108, 128, 1 << 16) / 10);
  EXPECT_GT(product(128, 128, 1 << 16), product(128 * 108, 128, 1 << 16) / 108);

  AttentionWork full{8, 16, 16, 4096, 4096, 128, 128, false, false, false, Arithmetic::Bf16};
  AttentionWork causal = full;
  causal.causal = true;
  EXPECT_NEAR(predictUs(causal, a100) / predictUs(full, a100), 0.5, 0.05);
}

TEST(GpuModel, ScalesOnlyTheCalibratedFamily) {
  Device calibrated = gpu("L4");
  calibrated.scale[Workload(MatmulWork()).index()] = 2;
  EXPECT_EQ(predictUs(MatmulWork(), calibrated), 2 * predictUs(MatmulWork(), gpu("L4")));
  EXPECT_EQ(predictUs(PoolWork(), calibrated), predictUs(PoolWork(), gpu("L4")));
}

} // namespace
} // namespace gpipe
