// The paths that only a fault in a library's stand-in can force, and launches of generated kernels.

#include "gpipe/emulated.h"
#include "Cuda.h"
#include "gpipe/launch.h"

#include <cstdlib>

namespace gpipe {
namespace {

struct Packed {
  float *buffers[3];
};

constexpr unsigned kBlocks = 4;

/// The sum of GEMMs, with a block for each. The last block to finish adds them up.
__global__ void dot(const float *a, const float *b, float *result, cuda::Scratch scratch) {
  scratch.partials[blockIdx.x] = a[blockIdx.x] * b[blockIdx.x];
  if (atomicAdd(scratch.counters, 1U) + 1 < kBlocks)
    return;
  *result = *scratch.counters = 0;
  for (unsigned block = 0; block < kBlocks; ++block)
    *result += scratch.partials[block];
}

__global__ void packedDot(Packed packed, cuda::Scratch scratch) {
  dot(packed.buffers[0], packed.buffers[1], packed.buffers[2], scratch);
}

} // namespace

const cuda::Kernel &cuda::generatedKernel(int index) {
  static const std::array<Kernel, 2> kKernels{
      {{GPIPE_ENTRY(dot), 3, kBlocks, 1, /*packed=*/false, /*counters=*/1, /*partials=*/kBlocks},
       {GPIPE_ENTRY(packedDot), 3, kBlocks, 1, /*packed=*/true, 1, kBlocks}}};
  return kKernels[index];
}

namespace runtime::test {
namespace {

struct Injecting {
  explicit Injecting(const char *faults) { setenv("GPIPE_EMULATOR_FAULTS", faults, 1); }
  ~Injecting() { unsetenv("GPIPE_EMULATOR_FAULTS"); }
};

TEST(EmulatedRoutines, GeneratedKernelsGetTheirBuffersAndScratch) {
  Random random(1);
  for (int kernel : {0, 1}) {
    Case call = matmulCase(random, plainMatmul(1, 1, kBlocks), GPIPE_F32, GPIPE_F32);
    call.parameters = {.function = GPIPE_KERNEL, .kernel = kernel};
    EXPECT_TRUE(agrees(call, run(call)));
  }
}

TEST(EmulatedRoutines, EpiloguesAreFusedUnlessTheHeuristicsFindNothing) {
  Random random(2);
  for (const Case &call : epilogueCases(random)) {
    expectRightBy(call, run(call), "cuBLASLt, fused epilogue");
    for (const char *fault : {"no-epilogue", "no-matmul-algorithm"}) {
      Injecting injecting(fault);
      expectRightBy(call, run(call), "cuBLASLt, separate epilogue");
    }
  }
}

TEST(EmulatedRoutines, ConvolutionsWidenAndThenGoDirect) {
  Random random(3);
  for (gpipe_function function : kConvolutions) {
    Case call = convolutionCase(random, function, plainWindow(2, 4, 6, 5, 3, 1), GPIPE_BF16);
    Injecting only32("no-16-bit-convolution");
    Outcome widened = run(call);
    expectRightBy(call, widened, "cuDNN", "widened");
    expectRightBy(call, runOnCuda(call, {.workspaceLimit = 4096}), "direct");
    Injecting none("no-convolution-algorithm");
    expectRightBy(call, run(call), "direct");
  }
}

TEST(EmulatedRoutines, AConvolutionsEpilogueIsFusedUnlessThereIsNoEngine) {
  Random random(6);
  gpipe_window w = plainWindow(2, 8, 8, 5, 3, 1);
  w.bias_relu = 1;
  Case call = convolutionCase(random, GPIPE_CONV, w, GPIPE_BF16);
  expectRightBy(call, run(call), "cuDNN", "fused epilogue");
  Injecting none("no-epilogue");
  expectRightBy(call, run(call), "cuDNN", "separate epilogue");
}

TEST(EmulatedRoutines, OnlyAutotuningMayGiveUpDeterminism) {
  Random random(4);
  Case call =
      convolutionCase(random, GPIPE_CONV_INPUT_GRAD, plainWindow(1, 4, 4, 5, 3, 1), GPIPE_F32);
  expectRightBy(call, run(call), "cuDNN engine 1");
  expectRightBy(call, runOnCuda(call, {.autotune = true}), "cuDNN", "timed");
  // Only the engine that is not deterministic fits in this.
  expectRightBy(call, runOnCuda(call, {.workspaceLimit = 5000}), "direct");
  expectRightBy(call, runOnCuda(call, {.autotune = true, .workspaceLimit = 5000}),
                "cuDNN engine 0");
}

TEST(EmulatedRoutines, Tf32LosesWhatFloat32Keeps) {
  Random random(5);
  Case gemm = matmulCase(random, plainMatmul(8, 8, 8), GPIPE_F32, GPIPE_F32);
  Case convolution = convolutionCase(random, GPIPE_CONV, plainWindow(1, 4, 4, 5, 3, 1), GPIPE_F32);
  gemm.parameters.matmul.tf32 = convolution.parameters.window.tf32 = true;
  EXPECT_FALSE(agrees(gemm, run(gemm)));
  EXPECT_FALSE(agrees(convolution, run(convolution)));
}

} // namespace
} // namespace runtime::test
} // namespace gpipe
