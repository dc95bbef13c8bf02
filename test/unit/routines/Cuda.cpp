#include "Cuda.h"

#include "cuda/Annotations.h"
#include "cuda/Streams.h"
#include "cuda/routines/Launch.h"

#include <cstring>

namespace gpipe::runtime::test {
namespace {

using namespace cuda;

/// Lets all cases share the libraries' handles, which are slow to make.
class Gpu : public testing::Environment {
public:
  void SetUp() override {
    if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0)
      GTEST_SKIP() << "this host has no GPU";
    stream = makeStream(/*urgent=*/false);
    libraries = std::make_unique<Libraries>(stream.get(), PlatformOptions{});
  }

  void TearDown() override {
    libraries.reset();
    stream.reset();
  }

  static inline Owned<cudaStream_t> stream;
  static inline std::unique_ptr<Libraries> libraries;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): gtest's own main runs these tests.
[[maybe_unused]] const testing::Environment *const kGpu =
    testing::AddGlobalTestEnvironment(new Gpu);

Owned<void *> allocatePinned(size_t bytes) {
  void *memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped));
  return {std::memset(memory, 0, bytes), cudaFreeHost};
}

void copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
  check(cudaMemcpyAsync(to, from, bytes, kind, Gpu::stream.get()));
  check(cudaStreamSynchronize(Gpu::stream.get()));
}

void replay(const std::function<void()> &enqueue) {
  cudaStream_t stream = Gpu::stream.get();
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  enqueue();
  cudaGraph_t captured = nullptr;
  check(cudaStreamEndCapture(stream, &captured));
  Owned<cudaGraph_t> graph(captured, cudaGraphDestroy);
  auto executable = own(cudaGraphInstantiateWithFlags, cudaGraphExecDestroy, captured, 0);
  check(cudaGraphLaunch(executable.get(), stream));
  check(cudaStreamSynchronize(stream));
}

} // namespace

Libraries &librariesWith(const PlatformOptions &options) {
  Gpu::libraries->options = options;
  return *Gpu::libraries;
}

Outcome runOnCuda(const Case &call, const PlatformOptions &options, const Prepare &prepare) {
  Libraries &libraries = librariesWith(options);
  std::vector<gpipe_operand> operands;
  gpipe_routine description = call.describe(operands);
  Owned<void *> flag = allocatePinned(sizeof(int));
  auto *badIndex = static_cast<int *>(flag.get());
  Routine routine =
      prepare ? prepare(libraries, description) : prepareRoutine(libraries, description, badIndex);

  Memory workspace = allocateFilled(routine.workspaceBytes, 0xff, libraries.stream);
  std::vector<Memory> memory;
  std::vector<void *> buffers;
  buffers.reserve(operands.size());
  for (const gpipe_operand &operand : operands)
    buffers.push_back(
        memory.emplace_back(allocateFilled(operand.bytes, 0, libraries.stream)).get());
  auto resultOf = [&](const std::function<void()> &work) {
    for (size_t i = 0; i < buffers.size(); ++i)
      copy(buffers[i], call.tensors[i].bytes.data(), operands[i].bytes, cudaMemcpyHostToDevice);
    work();
    check(cudaStreamSynchronize(libraries.stream));
    Tensor result = call.tensors.back();
    copy(result.bytes.data(), buffers.back(), result.bytes.size(), cudaMemcpyDeviceToHost);
    return result;
  };
  auto enqueue = [&] {
    declareBuffers(&description, buffers.data(), workspace.get(), routine.workspaceBytes);
    routine.run(buffers.data(), workspace.get());
    declareBuffers(nullptr, nullptr, nullptr, 0);
  };
  Tensor first = resultOf(enqueue), second = resultOf([&] { replay(enqueue); });
  EXPECT_TRUE(options.autotune || first.bytes == second.bytes)
      << call.description << " by '" << routine.method << "' gives other bits on replay";
  return {second, routine.method, routine.workspaceBytes, *badIndex != 0};
}

Outcome run(const Case &call) { return runOnCuda(call, {}); }

void expectRightBy(const Case &call, const Outcome &outcome, std::string_view prefix,
                   std::string_view suffix) {
  EXPECT_TRUE(agrees(call, outcome));
  EXPECT_TRUE(outcome.method.starts_with(prefix) && outcome.method.ends_with(suffix))
      << call.description << " ran by '" << outcome.method << "'";
}

std::vector<Case> epilogueCases(Random &random) {
  std::vector<Case> cases;
  for (gpipe_type type : kFloatTypes)
    for (gpipe_activation activation : {GPIPE_NO_ACTIVATION, GPIPE_GELU})
      for (int trial = 0; trial < 8; ++trial) {
        gpipe_matmul p = randomMatmul(random);
        p.activation = activation;
        p.bias = activation == GPIPE_NO_ACTIVATION || trial % 2;
        p.tf32 = type == GPIPE_F32 && trial >= 6;
        cases.push_back(matmulCase(random, p, type, trial >= 6 ? GPIPE_F32 : type));
      }
  return cases;
}

} // namespace gpipe::runtime::test
