// Attention on CUDA against a plain softmax in double precision. This builds twice: for the
// emulator, and with GPIPE_ON_GPU for NVIDIA's libraries.

#include "cuda/attention/Attention.h"
#include "cuda/Annotations.h"
#include "cuda/attention/Fused.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <gtest/gtest.h>
#include <numeric>
#include <random>

namespace gpipe::runtime::cuda {
namespace {

#ifdef GPIPE_ON_GPU
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

using Values = std::vector<double>;
using Bytes = std::vector<std::byte>;

template <typename Use>
auto withType(gpipe_type type, Use use) {
  if (type == GPIPE_F32)
    return use(0.0F);
  return type == GPIPE_BF16 ? use(__nv_bfloat16()) : use(__half());
}

Bytes encode(gpipe_type type, const Values &values) {
  return withType(type, [&]<typename T>(T) {
    Bytes bytes(values.size() * sizeof(T));
    std::ranges::transform(values, reinterpret_cast<T *>(bytes.data()),
                           [](double value) { return T(static_cast<float>(value)); });
    return bytes;
  });
}

Values decode(gpipe_type type, const Bytes &bytes) {
  return withType(type, [&]<typename T>(T) {
    Values values(bytes.size() / sizeof(T));
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(reinterpret_cast<const T *>(bytes.data())[i]);
    return values;
  });
}

/// `Packed` has q, k and v side by side in the rows of one projection. `Odd` aligns nothing.
enum class Layout : uint8_t { ByPosition, ByHead, Packed, Odd };

/// The axes, beside the keys, along which a bias varies.
enum BiasAxes : uint8_t { Samples = 1, Heads = 2, Queries = 4 };

struct Case {
  gpipe_type type = GPIPE_F32;
  gpipe_int samples = 2, heads = 2, keyHeads = heads, queries = 24, keys = queries;
  gpipe_int depth = 16, valueDepth = depth;
  bool causal = false, safe = false, biased = false;
  int biasAxes = Samples | Queries;
  /// If not 0, the bias has this at a third of its places, and with `masksRows` in whole rows too.
  float mask = 0;
  bool masksRows = false;
  /// Added to the whole bias.
  float biasLevel = 0;
  Layout layout = Layout::ByPosition;
  bool trains = true;
};

std::string describe(const Case &c) {
  return concat("type ", c.type, ", ", c.samples, " samples, heads ", c.heads, "/", c.keyHeads,
                ", scores ", c.queries, "x", c.keys, ", depth ", c.depth, "/", c.valueDepth,
                ", causal ", c.causal, ", safe ", c.safe, ", bias ", c.biased ? c.biasAxes : -1,
                ", mask ", c.mask, c.masksRows ? " in rows" : "", ", layout ",
                static_cast<int>(c.layout), ", trains ", c.trains);
}

gpipe_heads layOut(Layout layout, gpipe_int positions, gpipe_int heads, gpipe_int depth) {
  gpipe_int row = heads * depth;
  switch (layout) {
  case Layout::ByPosition:
    return {0, positions * row, row, depth};
  case Layout::ByHead:
    return {0, positions * row, depth, positions * depth};
  case Layout::Packed:
    return {row, positions * 3 * row, 3 * row, depth};
  default:
    return {3, positions * (row + 1) + 2, row + 1, depth};
  }
}

gpipe_int rowAt(const gpipe_heads &layout, gpipe_int sample, gpipe_int position, gpipe_int head) {
  return layout.offset + sample * layout.sample_stride + position * layout.position_stride +
         head * layout.head_stride;
}

struct Problem {
  explicit Problem(const Case &c) : type(c.type) {
    a = {.samples = c.samples,
         .heads = c.heads,
         .key_heads = c.keyHeads,
         .queries = c.queries,
         .keys = c.keys,
         .depth = c.depth,
         .value_depth = c.valueDepth,
         .causal = c.causal,
         .safe = c.safe,
         .biased = c.biased,
         .trains = c.trains,
         .scale = 1.5F / std::sqrt(static_cast<float>(c.depth)),
         .q = layOut(c.layout, c.queries, c.heads, c.depth),
         .k = layOut(c.layout, c.keys, c.keyHeads, c.depth),
         .v = layOut(c.layout, c.keys, c.keyHeads, c.valueDepth)};
    gpipe_int last = c.samples - 1;
    q = draw(type, rowAt(a.q, last, c.queries - 1, c.heads - 1) + c.depth);
    k = draw(type, rowAt(a.k, last, c.keys - 1, c.keyHeads - 1) + c.depth);
    v = draw(type, rowAt(a.v, last, c.keys - 1, c.keyHeads - 1) + c.valueDepth);
    outputGrad = draw(type, c.samples * c.queries * c.heads * c.valueDepth);
    if (c.biased)
      drawBias(c);
  }

  Values draw(gpipe_type as, gpipe_int count) {
    Values values(count);
    std::normal_distribution<float> normal;
    std::ranges::generate(values, [&] { return normal(random); });
    return decode(as, encode(as, values));
  }

  void drawBias(const Case &c) {
    gpipe_int size = c.keys;
    auto strideOf = [&](BiasAxes axis, gpipe_int length) {
      return c.biasAxes & axis ? std::exchange(size, size * length) : 0;
    };
    a.bias.offset = c.layout == Layout::Odd ? 5 : 0;
    a.bias.position_stride = strideOf(Queries, c.queries);
    a.bias.head_stride = strideOf(Heads, c.heads);
    a.bias.sample_stride = strideOf(Samples, c.samples);
    bias = draw(GPIPE_F32, a.bias.offset + size);
    for (double &value : bias)
      value = static_cast<float>(value + c.biasLevel);
    // The first key stays, so that only `masksRows` leaves a query with nothing to see.
    for (gpipe_int i = 0; c.mask != 0 && i < size; ++i)
      if ((i % c.keys > 0 && random() % 3 == 0) || (c.masksRows && i / c.keys % 3 == 1))
        bias[a.bias.offset + i] = c.mask;
  }

  gpipe_type type;
  gpipe_attention a{};
  Values q, k, v, bias, outputGrad;
  std::mt19937 random{7};
};

enum class Path : uint8_t { Tiled, Fused };

/// The output, and the gradients of q, k and v.
using Results = std::array<Values, 4>;

double dot(const double *x, const double *y, gpipe_int count) {
  return std::inner_product(x, x + count, y, 0.0);
}

void addScaled(double *sum, double factor, const double *row, gpipe_int count) {
  for (gpipe_int i = 0; i < count; ++i)
    sum[i] += factor * row[i];
}

void addPlainRow(Results &results, const Problem &p, gpipe_int sample, gpipe_int head,
                 gpipe_int query, Path path) {
  const gpipe_attention &a = p.a;
  auto &[output, qGrad, kGrad, vGrad] = results;
  gpipe_int keyHead = head / (a.heads / a.key_heads);
  gpipe_int seen = a.causal ? std::min(query + 1, a.keys) : a.keys;
  gpipe_int row = (sample * a.queries + query) * a.heads + head;
  const double *q = &p.q[rowAt(a.q, sample, query, head)], *dy = &p.outputGrad[row * a.value_depth];
  auto k = [&](gpipe_int key) { return &p.k[rowAt(a.k, sample, key, keyHead)]; };
  auto v = [&](gpipe_int key) { return &p.v[rowAt(a.v, sample, key, keyHead)]; };

  Values weights(seen), weightGrads(seen);
  for (gpipe_int key = 0; key < seen; ++key) {
    weights[key] = a.scale * dot(q, k(key), a.depth) +
                   (a.biased ? p.bias[rowAt(a.bias, sample, query, head) + key] : 0);
    weightGrads[key] = dot(dy, v(key), a.value_depth);
  }
  double maximum = std::ranges::max(weights), total = 0;
  if (a.safe && maximum == -INFINITY)
    return;
  for (double &weight : weights)
    total += weight = std::exp(weight - maximum);
  for (double &weight : weights)
    weight /= total;

  double mean = dot(weights.data(), weightGrads.data(), seen);
  for (gpipe_int key = 0; key < seen; ++key) {
    gpipe_int keyRow = (sample * a.keys + key) * a.key_heads + keyHead;
    double scoreGrad = a.scale * weights[key] * (weightGrads[key] - mean);
    addScaled(&output[row * a.value_depth], weights[key], v(key), a.value_depth);
    // Through cuDNN, a wholly masked row passes no gradient.
    if (path == Path::Fused && maximum < -1e6 && maximum != -INFINITY)
      continue;
    addScaled(&qGrad[row * a.depth], scoreGrad, k(key), a.depth);
    addScaled(&kGrad[keyRow * a.depth], scoreGrad, q, a.depth);
    addScaled(&vGrad[keyRow * a.value_depth], weights[key], dy, a.value_depth);
  }
}

Results computePlainly(const Problem &p, Path path) {
  const gpipe_attention &a = p.a;
  gpipe_int rows = a.samples * a.queries * a.heads, keyRows = a.samples * a.keys * a.key_heads;
  Results results{Values(rows * a.value_depth), Values(rows * a.depth), Values(keyRows * a.depth),
                  Values(keyRows * a.value_depth)};
  for (gpipe_int sample = 0; sample < a.samples; ++sample)
    for (gpipe_int head = 0; head < a.heads; ++head)
      for (gpipe_int query = 0; query < a.queries; ++query)
        addPlainRow(results, p, sample, head, query, path);
  return results;
}

/// Errors count relative to the largest expected value, or to 1, the inputs' scale.
void expectClose(const Values &actual, const Values &expected, gpipe_type type, const char *name) {
  ASSERT_EQ(actual.size(), expected.size()) << name;
  double largest = 1;
  for (double value : expected)
    largest = std::fmax(largest, std::abs(value));
  double tolerance = largest * (type == GPIPE_F32 ? 1e-4 : type == GPIPE_BF16 ? 2.5e-2 : 4e-3);
  for (size_t i = 0; i < actual.size(); ++i)
    if (std::isnan(expected[i]) ? !std::isnan(actual[i])
                                : !(std::abs(actual[i] - expected[i]) <= tolerance))
      FAIL() << name << "[" << i << "] is " << actual[i] << " instead of " << expected[i];
}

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
    const gpipe_attention &a = p.a;
    std::vector<Owned<void *>> memory;
    std::vector<void *> buffers;
    std::vector<gpipe_operand> operands;
    auto add = [&](gpipe_type type, const Values &values, gpipe_use use) {
      Bytes bytes = encode(type, values);
      buffers.push_back(memory.emplace_back(upload(bytes)).get());
      operands.push_back({type, static_cast<gpipe_int>(bytes.size()), use});
      return operands.size() - 1;
    };
    auto addResult = [&](gpipe_type type, gpipe_int count) {
      return add(type, Values(count, NAN), GPIPE_WRITES);
    };
    std::array<Routine, 2> passes; // While the first lives, the second finds its plans.
    auto launch = [&](gpipe_function function) {
      gpipe_routine routine{.function = function,
                            .attention = a,
                            .name = "attention",
                            .operands = {operands.data(), static_cast<int>(operands.size())}};
      Routine &pass = passes[function == GPIPE_ATTENTION_GRAD];
      pass = prepare(*libraries, routine);
      method = pass.method;
      EXPECT_TRUE(method.starts_with(path == Path::Fused ? "cuDNN" : "tiled")) << method;
      EXPECT_LE(pass.workspaceBytes, libraries->options.workspaceLimit);
      execute(routine, pass, buffers);
    };
    auto fetch = [&](size_t index) {
      return decode(p.type, download(buffers[index], operands[index].bytes));
    };

    gpipe_int rows = a.samples * a.queries * a.heads, keyRows = a.samples * a.keys * a.key_heads;
    for (const Values *input : {&p.q, &p.k, &p.v})
      add(p.type, *input, GPIPE_READS);
    if (a.biased)
      add(GPIPE_F32, p.bias, GPIPE_READS);
    size_t output = addResult(p.type, rows * a.value_depth);
    addResult(GPIPE_F32, 2 * rows);
    launch(GPIPE_ATTENTION);
    if (!a.trains)
      return {fetch(output)};

    for (gpipe_operand &operand : operands)
      operand.use = GPIPE_READS;
    add(p.type, p.outputGrad, GPIPE_READS);
    size_t qGrad = addResult(p.type, rows * a.depth), kGrad = addResult(p.type, keyRows * a.depth),
           vGrad = addResult(p.type, keyRows * a.value_depth);
    launch(GPIPE_ATTENTION_GRAD);
    return {fetch(output), fetch(qGrad), fetch(kGrad), fetch(vGrad)};
  }

  void verify(const Problem &problem, Path path) {
    Results actual = run(problem, path), expected = computePlainly(problem, path);
    constexpr std::array kNames{"output", "q's gradient", "k's gradient", "v's gradient"};
    SCOPED_TRACE(method);
    for (size_t i = 0; i < (problem.a.trains ? kNames.size() : 1); ++i)
      expectClose(actual[i], expected[i], problem.type, kNames[i]);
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
  decltype(&prepareAttention) prepare = prepareAttention;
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
