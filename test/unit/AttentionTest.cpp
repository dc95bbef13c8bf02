// Attention on CUDA against a plain softmax in double precision. This builds twice: for the
// emulator, and with GPIPE_ON_GPU for NVIDIA's libraries.

#include "cuda/attention/Attention.h"
#include "AttentionCases.h"
#include "cuda/Annotations.h"
#include "cuda/attention/Fused.h"
#include "cuda/attention/Hopper.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <gtest/gtest.h>
#include <random>

namespace gpipe::runtime::cuda {
namespace {

#ifdef GPIPE_ON_GPU
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

using namespace attention_cases;
using attention_cases::Bytes;

enum class Path : uint8_t { Tiled, Fused, Hopper };

class Attention : public testing::Test {
protected:
  void SetUp() override {
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0)
      GTEST_SKIP() << "there is no GPU";
    stream = own(cudaStreamCreateWithPriority, cudaStreamDestroy, cudaStreamNonBlocking, 0);
    libraries = std::make_unique<Libraries>(stream.get(), PlatformOptions{});
  }

  /// Runs the forward pass and, if it trains, the backward pass. Both must take `path`.
  Results run(const Problem &p, Path path) {
    std::array<Routine, 2> passes; // While the first lives, the second finds its plans.
    return attention_cases::run(p, [&](const gpipe_routine &routine, std::vector<Bytes> &contents) {
      Routine &pass = passes[routine.function == GPIPE_ATTENTION_GRAD];
      pass = prepare(*libraries, routine);
      method = pass.method;
      constexpr std::array kMethods{"tiled", "cuDNN", "Hopper"};
      EXPECT_TRUE(method.starts_with(kMethods[static_cast<size_t>(path)])) << method;
      EXPECT_LE(pass.workspaceBytes, libraries->options.workspaceLimit);
      std::vector<Owned<void *>> memory;
      std::vector<void *> buffers;
      buffers.reserve(contents.size());
      for (const Bytes &bytes : contents)
        buffers.push_back(memory.emplace_back(upload(bytes)).get());
      execute(routine, pass, buffers);
      for (size_t i = 0; i < buffers.size(); ++i)
        contents[i] = download(buffers[i], contents[i].size());
    });
  }

  void verify(const Problem &problem, Path path) {
    Results actual = run(problem, path);
    SCOPED_TRACE(method);
    expectPlainResults(actual, problem, path == Path::Fused && problem.a.biased);
  }

  void verify(const Case &c, Path path) {
    SCOPED_TRACE(describe(c));
    verify(Problem(c), path);
  }

  /// Runs a pass and, with `replays`, wipes its results and runs it again from a CUDA graph.
  void execute(const gpipe_routine &routine, const Routine &pass, std::vector<void *> &buffers) {
    Owned<void *> workspace = upload(Bytes(pass.workspaceBytes + 1, std::byte{0xff}));
    auto enqueue = [&] {
      declareBuffers(&routine, buffers.data(), workspace.get(), pass.workspaceBytes);
      pass.run(buffers.data(), static_cast<std::byte *>(workspace.get()));
      declareBuffers(nullptr, nullptr, nullptr, 0);
    };
    enqueue();
    finish();
    if (!replays)
      return;
    for (int i = 0; i < routine.operands.count; ++i)
      if (const gpipe_operand &operand = routine.operands.items[i]; operand.use == GPIPE_WRITES)
        check(cudaMemsetAsync(buffers[i], 0xff, operand.bytes, stream.get()));
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
    enqueue();
    check(cudaStreamEndCapture(stream.get(), &graph));
    Owned<cudaGraph_t> captured(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0));
    Owned<cudaGraphExec_t> instantiated(executable, cudaGraphExecDestroy);
    check(cudaGraphLaunch(executable, stream.get()));
    finish();
  }

  Owned<void *> upload(const Bytes &bytes) {
    void *device = nullptr;
    check(cudaMalloc(&device, bytes.size()));
    Owned<void *> host = allocateHost(bytes.size());
    std::memcpy(host.get(), bytes.data(), bytes.size());
    check(cudaMemcpyAsync(device, host.get(), bytes.size(), cudaMemcpyHostToDevice, stream.get()));
    finish();
    return {device, cudaFree};
  }

  Bytes download(const void *device, size_t size) {
    Owned<void *> host = allocateHost(size);
    check(cudaMemcpyAsync(host.get(), device, size, cudaMemcpyDeviceToHost, stream.get()));
    finish();
    const auto *first = static_cast<const std::byte *>(host.get());
    return {first, first + size};
  }

  static Owned<void *> allocateHost(size_t size) {
    void *host = nullptr;
    check(cudaHostAlloc(&host, size, cudaHostAllocPortable));
    return {host, cudaFreeHost};
  }

  void finish() { check(cudaStreamSynchronize(stream.get())); }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  }

  Owned<cudaStream_t> stream;
  std::unique_ptr<Libraries> libraries;
  std::mt19937 random{1};
  bool replays = false;
  decltype(&prepareAttention) prepare = preparePortableAttention;
  /// That of the last pass.
  std::string method;
};

class FusedAttention : public Attention {
protected:
  void SetUp() override {
#ifndef GPIPE_HAS_CUDNN_FRONTEND
    GTEST_SKIP() << "the runtime was built without cudnn-frontend";
#endif
    Attention::SetUp();
  }
};

class HopperAttention : public Attention {
protected:
  void SetUp() override {
    Attention::SetUp();
    prepare = prepareAttention;
    if (!IsSkipped() && currentCapability() != 90)
      GTEST_SKIP() << "the GPU is no Hopper";
  }
};

#define EXPECT_METHOD(phrase) EXPECT_PRED_FORMAT2(testing::IsSubstring, phrase, method)

TEST_F(Attention, TiledKernelsTakeAnyShape) {
  for (int trial = 0; trial < 30; ++trial) {
    gpipe_int keyHeads = pick({1, 2});
    Case c{.type = pick({GPIPE_F32, GPIPE_F32, GPIPE_BF16, GPIPE_F16}),
           .samples = pick({1, 2}),
           .heads = keyHeads * pick({1, 1, 3}),
           .keyHeads = keyHeads,
           .queries = pick({1, 7, 64, 65, 130}),
           .keys = pick({1, 5, 64, 67, 129}),
           // cuDNN takes neither depth.
           .depth = pick({1, 4, 13, 68, 132}),
           .valueDepth = pick({3, 12, 64, 70, 140}),
           .causal = pick({false, true}),
           .biased = pick({false, true}),
           .biasAxes = static_cast<int>(random() % 8),
           .mask = pick({0.0F, -INFINITY, -FLT_MAX}),
           .layout = pick({Layout::ByPosition, Layout::ByHead, Layout::Packed, Layout::Odd})};
    verify(c, Path::Tiled);
  }
}

TEST_F(Attention, TiledKernelsTakeAnyStructure) {
  for (int trial = 0; trial < 400; ++trial) {
    gpipe_int queries = pick({9, 70, 140});
    // cuDNN does not take the depth.
    Case c{.type = pick({GPIPE_F32, GPIPE_F32, GPIPE_BF16, GPIPE_F16}),
           .samples = 2,
           .keyHeads = pick({1, 2}),
           .queries = queries,
           .keys = pick({queries, queries, gpipe_int{66}}),
           .depth = pick({4, 12})};
    c = withStructure(c, random);
    // The short ones take no time, and show rounding most.
    if (kOnGpu || trial < 40 || c.queries + c.keys < 20)
      verify(c, Path::Tiled);
  }
}

TEST_F(HopperAttention, TakesAnyShapeThatSuitsIt) {
  for (int trial = 0; trial < (kOnGpu ? 150 : 10); ++trial) {
    gpipe_int keyHeads = pick({1, 2}), depth = pick({40, 64, 64, 80, 128});
    replays = trial % 2 == 0;
    verify({.type = pick({GPIPE_BF16, GPIPE_F16}),
            .samples = pick({1, 2}),
            .heads = keyHeads * pick({1, 1, 3}),
            .keyHeads = keyHeads,
            .queries = pick({1, 7, 64, 65, 197}),
            .keys = pick({1, 5, 64, 67, 129}),
            .depth = depth,
            .valueDepth = pick({depth, depth, gpipe_int{24}}),
            .causal = pick({false, true}),
            .layout = pick({Layout::ByPosition, Layout::ByHead, Layout::Packed}),
            .trains = pick({true, true, false})},
           Path::Hopper);
  }
}

TEST_F(HopperAttention, TakesWindowsMasksDropoutAndPackedSamples) {
  for (int trial = 0; trial < (kOnGpu ? 300 : 16); ++trial) {
    gpipe_int queries = pick({9, 70, kOnGpu ? 333 : 140});
    Case c{.type = pick({GPIPE_BF16, GPIPE_F16}),
           .keyHeads = pick({1, 2}),
           .queries = queries,
           .keys = pick({queries, queries, gpipe_int{66}}),
           .depth = pick({40, 40, 72})};
    c = withStructure(c, random);
    c.segmented = c.biased = c.isRelative = c.trainsBias = false;
    c.cap = 0;
    verify(c, Path::Hopper);
  }
}

TEST_F(HopperAttention, ABlockGoesOnFromItemToItem) {
  prepare = [](Libraries &own, const gpipe_routine &routine) {
    return prepareHopperAttention(own.stream, routine, /*multiprocessors=*/2);
  };
  for (bool causal : {false, true})
    verify({.type = GPIPE_BF16,
            .samples = 3,
            .heads = 2,
            .keyHeads = 1,
            .queries = 150,
            .keys = 150,
            .depth = 40,
            .causal = causal},
           Path::Hopper);
}

// The stream is longer than the ring, and on a GPU a block has several items.
TEST_F(HopperAttention, RepeatsItsBitsAtLength) {
  for (gpipe_int depth : {64, 128}) {
    Problem problem({.type = GPIPE_BF16,
                     .samples = kOnGpu ? 5 : 1,
                     .heads = kOnGpu ? 16 : 1,
                     .keyHeads = kOnGpu ? 8 : 1,
                     .queries = 450,
                     .depth = depth,
                     .causal = true});
    Results first = run(problem, Path::Hopper);
    expectPlainResults(first, problem);
    EXPECT_TRUE(first == run(problem, Path::Hopper));
  }
}

// Later keys outweigh all before them, in some rows by so much that no float has both weights.
TEST_F(HopperAttention, FollowsMaximaThatRiseLate) {
  for (gpipe_type type : {GPIPE_BF16, GPIPE_F16}) {
    Problem problem(
        {.type = type, .samples = 1, .heads = 1, .queries = 12, .keys = 200, .depth = 64});
    for (gpipe_int query = 0; query < 12; ++query)
      problem.q[64 * query] = std::array{0.0, 8.0, 64.0}[query % 3];
    for (gpipe_int key = 0; key < 200; ++key)
      problem.k[64 * key] = key < 64 ? -32768 : (key < 150 ? -8 : 0);
    Results results = run(problem, Path::Hopper);
    // With such keys, the rounding of the scores' gradients swamps those of the queries and keys.
    problem.a.trains = 0;
    expectPlainResults(results, problem);
  }
}

TEST_F(HopperAttention, KeepsOneSamplesNanFromTheNext) {
  Case c{.type = GPIPE_BF16, .samples = 3, .queries = 70, .depth = 64, .safe = true};
  c.packsQueries = c.packsKeys = true;
  Problem problem(c);
  Results clean = run(problem, Path::Hopper);
  gpipe_int row = c.heads * c.depth;
  gpipe_int queries = problem.querySpans[2].row * row, keys = problem.keySpans[2].row * row;
  ASSERT_TRUE(queries > 0 && keys > 0 && problem.keySpans[2].count > 0);
  for (auto [values, first] : {std::pair{&problem.q, queries},
                               {&problem.outputGrad, queries},
                               {&problem.k, keys},
                               {&problem.v, keys}})
    std::fill(values->begin() + first, values->end(), NAN);
  Results spoilt = run(problem, Path::Hopper);
  for (size_t i = 0; i < 4; ++i)
    EXPECT_TRUE(std::equal(clean[i].begin(), clean[i].begin() + (i < 2 ? queries : keys),
                           spoilt[i].begin()));
}

TEST_F(FusedAttention, TakesMaskedAndPackedSamplesOnCopies) {
  for (int trial = 0; trial < (kOnGpu ? 12 : 40); ++trial) {
    Case c{.type = pick({GPIPE_BF16, GPIPE_F16}),
           .samples = 3,
           .keyHeads = pick({1, 2}),
           .queries = pick({24, 70}),
           .causal = pick({false, true}),
           .safe = true,
           .trains = pick({true, true, false}),
           .hiding = pick({-INFINITY, -FLT_MAX}),
           .hasHoles = pick({false, true}),
           .packsQueries = pick({false, true}),
           .packsKeys = pick({false, true}),
           .seed = static_cast<unsigned>(trial)};
    replays = trial % 2 == 0;
    verify(c, Path::Fused);
    EXPECT_METHOD("on copies");
  }
}

TEST_F(FusedAttention, GoesBackInBlocksWhereOneHeadWouldNotFit) {
  // The scores of one head take 800 KiB.
  libraries->options.workspaceLimit = size_t{500} << 10U;
  for (bool causal : {false, true})
    for (float hiding : {0.0F, -INFINITY}) {
      verify({.type = GPIPE_BF16,
              .queries = 600,
              .causal = causal,
              .safe = true,
              .hiding = hiding,
              .packsQueries = hiding != 0,
              .packsKeys = hiding != 0},
             Path::Fused);
      EXPECT_METHOD("in blocks of 256");
    }
}

TEST_F(Attention, RowsMaskedByTheLowestFloatAreUniform) {
  for (bool causal : {false, true})
    verify({.queries = 70, .causal = causal, .biased = true, .mask = -FLT_MAX, .masksRows = true},
           Path::Tiled);
}

TEST_F(Attention, RowsOfMinusInfinityAreZeroIfSafeAndOtherwiseNan) {
  for (bool safe : {false, true})
    verify({.queries = 70, .safe = safe, .biased = true, .mask = -INFINITY, .masksRows = true},
           Path::Tiled);
}

TEST_F(Attention, KeysMayAllLieInALaterTile) {
  Problem problem({.queries = 3, .keys = 140, .biased = true, .biasAxes = 0});
  std::fill_n(problem.bias.begin(), 128, -INFINITY);
  replays = true;
  verify(problem, Path::Tiled);
}

TEST_F(FusedAttention, TakesWhatItsLimitsAllow) {
  // On a GPU, each case compiles kernels for some seconds.
  for (int trial = 0; trial < (kOnGpu ? 10 : 40); ++trial) {
    gpipe_int keyHeads = pick({1, 2}), depth = pick({8, 16, 40, 64, 128});
    Case c{.type = pick({GPIPE_BF16, GPIPE_F16}),
           .samples = pick({1, 2}),
           .heads = keyHeads * pick({1, 1, 3}),
           .keyHeads = keyHeads,
           .queries = pick({2, 7, 64, 65}),
           .keys = pick({5, 32, 64, 67}),
           .depth = depth,
           .valueDepth = pick({depth, depth, gpipe_int{24}}),
           .causal = pick({false, true}),
           .biased = pick({false, true}),
           .biasAxes = static_cast<int>(random() % 8),
           .mask = pick({0.0F, -INFINITY, -FLT_MAX}),
           .layout = pick({Layout::ByPosition, Layout::ByHead, Layout::Packed}),
           .trains = pick({true, true, false})};
    replays = trial % 2 == 0;
    bool isOdd = c.queries % 2 != 0 || c.keys % 2 != 0;
    verify(c, c.biased && c.trains && isOdd ? Path::Tiled : Path::Fused);
  }
}

// Programs avoid these shapes. They need not, once this has passed on real GPUs.
TEST_F(FusedAttention, CudnnTrainsWithABiasAtOddLengths) {
  prepare = prepareFusedAttention;
  for (gpipe_int length : {77, 127, 197})
    verify({.type = GPIPE_BF16,
            .queries = length,
            .depth = kOnGpu ? 64 : 8,
            .biased = true,
            .mask = -FLT_MAX},
           Path::Fused);
}

// cudnn-frontend puts the engine's workspace right after a float for each query.
TEST_F(FusedAttention, TakesAWorkspaceOfAnOddSize) {
  verify({.type = GPIPE_BF16, .samples = 1, .heads = 3, .queries = 197, .depth = 64}, Path::Fused);
}

TEST_F(FusedAttention, GivesWhollyMaskedRowsTheirExactOutput) {
  Case c{.type = GPIPE_F16, .queries = 70, .biased = true, .mask = -FLT_MAX, .masksRows = true};
  verify(c, Path::Fused);
  c.mask = -INFINITY;
  c.safe = c.causal = true;
  verify(c, Path::Fused);
  c.safe = c.trains = false;
  verify(c, Path::Fused);
}

TEST_F(FusedAttention, KeepsTheDetailOfALargeBias) {
  verify({.type = GPIPE_BF16, .causal = true, .biased = true, .biasLevel = -10000}, Path::Fused);
}

TEST_F(FusedAttention, SurvivesVeryLowScoresInAHalfFilledTile) {
  Problem problem({.type = GPIPE_F16, .queries = 64, .depth = 64, .biased = true});
  for (size_t row = 0; row < problem.q.size(); row += 64) {
    problem.q[row] = 32;
    problem.k[row] = -20;
  }
  Results results = run(problem, Path::Fused);
  for (const Values &result : results)
    EXPECT_TRUE(std::ranges::all_of(result, [](double value) { return std::isfinite(value); }));
}

TEST_F(FusedAttention, SplitsSamplesAndThenHeadsToFitTheWorkspace) {
  Case c{.type = GPIPE_BF16, .samples = 3, .heads = 4, .keyHeads = 2, .queries = 128};
  c.biased = c.masksRows = true;
  c.mask = -FLT_MAX;
  replays = true;
  // The scores of one head take 32 KiB, and so does a bias for them.
  libraries->options.workspaceLimit = size_t{400} << 10U;
  c.biasAxes = Samples | Heads | Queries;
  verify(c, Path::Fused);
  EXPECT_METHOD("in 3 calls");
  libraries->options.workspaceLimit = size_t{150} << 10U;
  c.biasAxes = Samples | Queries;
  verify(c, Path::Fused);
  EXPECT_METHOD("in 6 calls");
}

TEST_F(FusedAttention, RepeatsItsBitsUnlessAutotuned) {
  Problem problem({.type = GPIPE_BF16, .queries = kOnGpu ? 1024 : 48, .depth = 64, .causal = true});
  EXPECT_TRUE(run(problem, Path::Fused) == run(problem, Path::Fused));
  libraries->options.autotune = true;
  verify(problem, Path::Fused);
}

TEST_F(FusedAttention, FallsBackAndSaysWhy) {
  verify(Case{}, Path::Tiled);
  EXPECT_METHOD("float32");
  verify({.type = GPIPE_BF16, .depth = 12}, Path::Tiled);
  EXPECT_METHOD("multiple of 8");
  verify({.type = GPIPE_BF16, .keys = 1}, Path::Tiled);
  EXPECT_METHOD("longer sequences");
  verify({.type = GPIPE_F16, .layout = Layout::Odd}, Path::Tiled);
  EXPECT_METHOD("16 bytes");
  verify({.type = GPIPE_BF16, .keys = 23, .biased = true}, Path::Tiled);
  EXPECT_METHOD("odd lengths");
}

#ifdef GPIPE_ON_GPU

TEST_F(Attention, TiledKernelsTakeLargeShapes) {
  verify({.heads = 4, .keyHeads = 2, .queries = 1000, .depth = 128, .causal = true}, Path::Tiled);
  verify({.queries = 515, .depth = 300, .biased = true, .mask = -FLT_MAX}, Path::Tiled);
}

TEST_F(FusedAttention, TakesLargeShapes) {
  replays = true;
  Case c{.type = GPIPE_BF16, .heads = 4, .queries = 1024, .depth = 64, .layout = Layout::Packed};
  c.biased = true;
  c.mask = -FLT_MAX;
  verify(c, Path::Fused);
  verify(
      {.type = GPIPE_F16, .heads = 4, .keyHeads = 1, .queries = 777, .depth = 128, .causal = true},
      Path::Fused);
}

#else

TEST_F(FusedAttention, FallsBackWithoutAnEngine) {
  setenv("GPIPE_EMULATOR_FAULTS", "no-attention-engine", 1);
  verify({.type = GPIPE_BF16}, Path::Tiled);
  unsetenv("GPIPE_EMULATOR_FAULTS");
  EXPECT_METHOD("no engine");
}

TEST_F(FusedAttention, TheEmulatedEngineHasTheLimitsOfAGpu) {
  auto plan = [&](int64_t keys, int64_t depth, int64_t rowStride) {
    GraphTensor byQuery{{1, 1, 16, depth}, {8192, 8192, rowStride, 1}}, byKey = byQuery;
    byKey.sizes[2] = keys;
    GraphRequest request{.scale = 1, .workspaceLimit = SIZE_MAX};
    for (Role role : {Role::Q, Role::Output, Role::OutputGrad, Role::QGrad})
      request.tensors[role] = byQuery;
    for (Role role : {Role::K, Role::V, Role::KGrad, Role::VGrad})
      request.tensors[role] = byKey;
    request.tensors[Role::Statistics] = {{1, 1, 16, 1}, {16, 16, 1, 1}};
    planGraph(libraries->dnn(), request);
  };
  EXPECT_NO_THROW(plan(16, 256, 256));
  EXPECT_THROW(plan(1, 64, 64), Unsupported);
  EXPECT_THROW(plan(16, 64, 68), Unsupported);
  EXPECT_THROW(plan(16, 264, 264), Unsupported);
}

TEST_F(HopperAttention, LeavesOtherGpusAndShapesToCudnn) {
  verify({.type = GPIPE_BF16, .depth = 32}, Path::Fused);
  verify({.type = GPIPE_BF16, .depth = 64, .biased = true}, Path::Fused);
  verify({.type = GPIPE_BF16, .depth = 64, .cap = 2}, Path::Tiled);
  verify({.type = GPIPE_BF16, .depth = 64, .layout = Layout::Odd}, Path::Tiled);
  setenv("GPIPE_EMULATOR_CAPABILITY", "80", 1);
  verify({.type = GPIPE_BF16, .depth = 64}, Path::Fused);
  unsetenv("GPIPE_EMULATOR_CAPABILITY");
}

TEST_F(FusedAttention, FallsBackOnAnOlderGpu) {
  setenv("GPIPE_EMULATOR_CAPABILITY", "75", 1);
  verify({.type = GPIPE_F16}, Path::Tiled);
  setenv("GPIPE_EMULATOR_CAPABILITY", "80", 1);
  verify({.type = GPIPE_F16, .depth = 136, .trains = false}, Path::Fused);
  verify({.type = GPIPE_F16, .depth = 136}, Path::Tiled);
  unsetenv("GPIPE_EMULATOR_CAPABILITY");
}

TEST_F(FusedAttention, FallsBackFromKnownFaultsOfCudnn) {
  setenv("GPIPE_EMULATOR_CUDNN", "91001", 1);
  verify({.type = GPIPE_BF16, .trains = false}, Path::Tiled);
  EXPECT_METHOD("known faults");
  setenv("GPIPE_EMULATOR_CUDNN", "91500", 1);
  verify({.type = GPIPE_BF16, .trains = false}, Path::Fused);
  verify({.type = GPIPE_BF16, .keys = 128}, Path::Fused);
  verify({.type = GPIPE_BF16}, Path::Tiled);
  EXPECT_METHOD("multiple of 128 keys");
  unsetenv("GPIPE_EMULATOR_CUDNN");

  setenv("GPIPE_EMULATOR_CAPABILITY", "100", 1);
  verify({.type = GPIPE_BF16, .queries = 1, .keys = 24, .trains = false}, Path::Tiled);
  EXPECT_METHOD("single query");
  unsetenv("GPIPE_EMULATOR_CAPABILITY");
}

TEST_F(FusedAttention, FallsBackInBothPassesIfOnlyTheForwardPassFits) {
  libraries->options.workspaceLimit = 4096;
  verify({.type = GPIPE_BF16, .trains = false}, Path::Fused);
  verify({.type = GPIPE_BF16}, Path::Tiled);
  EXPECT_METHOD("more workspace");
}

#endif

} // namespace
} // namespace gpipe::runtime::cuda
