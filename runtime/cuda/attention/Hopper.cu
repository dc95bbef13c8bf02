#include "cuda/attention/Hopper.h"

#include "core/Operands.h"
#include "cuda/attention/HopperBackward.cuh"
#include "cuda/attention/HopperForward.cuh"
#include "gpipe/contract/CudaLimits.h"

#include <array>

namespace gpipe::runtime::cuda {
namespace {

using namespace hopper;

/// A block stays on its multiprocessor for the whole pass. Its last warpgroup is the copier.
template <typename Work>
__global__ void __launch_bounds__((kOwners + 1) * kThreads, 1)
    runPass(const __grid_constant__ Arguments x) {
  using Ring = Work::Ring;
  Ring &ring = Ring::start();
  // The shuffle tells the compiler that a warp agrees.
  int number = __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x / kThreads), 0);
  if (number == kOwners) {
    keepRegisters<40>();
    ring.fill(x);
  } else {
    takeRegisters<232>();
    Reader<Ring> reader{ring};
    forEachItem<Ring::kByKey>(x, [&](const Item &item) { Work(x, item, number).run(reader); });
  }
}

static_assert(sizeof(StagedSample) == kStagedSampleBytes);

enum class Result : uint8_t { Output, QGrad, KeyGrads };

int groupOf(const gpipe_attention &a) { return static_cast<int>(a.heads / a.key_heads); }

int turnsOf(const gpipe_attention &a, bool byKey) {
  return static_cast<int>(a.samples) * turnsOfSample(a, byKey, groupOf(a));
}

template <typename Work>
AttentionLaunch launchOf(const gpipe_attention &a, int multiprocessors) {
  using Ring = Work::Ring;
  return {GPIPE_ENTRY(&runPass<Work>), std::min(turnsOf(a, Ring::kByKey), multiprocessors),
          (kOwners + 1) * kThreads, sizeof(Ring) + Ring::kAlignment};
}

/// By `Result`.
template <typename T, int Panels>
constexpr std::array kPlanners{launchOf<Forward<T, Panels>>, launchOf<Backward<T, Panels, false>>,
                               launchOf<Backward<T, Panels, true>>};

Arguments argumentsFor(const TiledArguments &pass, Result result) {
  const gpipe_attention &a = pass.attention;
  const AttentionBuffers &b = pass.buffers;
  auto strided = [](void *data, const gpipe_heads &layout, gpipe_int depth, gpipe_int rows) {
    return Operand{static_cast<uint16_t *>(data), rows > 0 ? 0 : layout.sample_stride,
                   layout.head_stride, static_cast<int>(layout.position_stride),
                   static_cast<int>(depth)};
  };
  auto ofQueries = [&](void *data, gpipe_int depth) {
    return strided(data, {0, a.queries * a.heads * depth, a.heads * depth, depth}, depth,
                   a.query_rows);
  };
  auto ofKeys = [&](void *data, gpipe_int depth) {
    return strided(data, {0, a.keys * a.key_heads * depth, a.key_heads * depth, depth}, depth,
                   a.key_rows);
  };
  Operand q = strided(b.q, a.q, a.depth, a.query_rows), k = strided(b.k, a.k, a.depth, a.key_rows),
          v = strided(b.v, a.v, a.value_depth, a.key_rows),
          output = ofQueries(b.output, a.value_depth),
          gradient = ofQueries(b.outputGrad, a.value_depth);
  bool byKey = result == Result::KeyGrads;
  auto behind = static_cast<int>(std::min(a.behind, a.queries)),
       ahead = static_cast<int>(std::min(a.ahead, a.keys));
  Tensors tensors{{q}, {k, v}, {output}};
  if (result == Result::QGrad)
    tensors = {{q, gradient, output}, {k, v}, {ofQueries(b.qGrad, a.depth)}};
  if (byKey)
    tensors = {{k, v}, {q, gradient}, {ofKeys(b.kGrad, a.depth), ofKeys(b.vGrad, a.value_depth)}};
  return {tensors,          pass, groupOf(a), byKey ? ahead : behind, byKey ? behind : ahead,
          turnsOf(a, byKey)};
}

} // namespace

Routine prepareHopperAttention(cudaStream_t stream, const gpipe_routine &routine,
                               int multiprocessors) {
  const gpipe_attention &a = routine.attention;
  gpipe_type type = attentionType(routine);
  bool isBackward = routine.function == GPIPE_ATTENTION_GRAD;
  bool isDeep = std::max(a.depth, a.value_depth) > kSide;
  auto planners = type == GPIPE_BF16
                      ? (isDeep ? kPlanners<__nv_bfloat16, 2> : kPlanners<__nv_bfloat16, 1>)
                      : (isDeep ? kPlanners<__half, 2> : kPlanners<__half, 1>);
  std::vector<std::pair<Result, AttentionLaunch>> products;
  for (Result result : {Result::Output, Result::QGrad, Result::KeyGrads})
    if ((result != Result::Output) == isBackward)
      products.emplace_back(result, planners[static_cast<size_t>(result)](a, multiprocessors));
  // The tiled kernels take the samples whose mask is more than padding.
  AttentionLaunch sorting = planSorting({.attention = a});
  AttentionLaunches rest = a.masked ? planTiled(a, type, isBackward) : planGaps(a);
  size_t rowBytes = isBackward ? tiledWorkspaceFloats(a) * sizeof(float) : 0;

  auto run = [=, &routine, &a](void *const *buffers, std::byte *workspace) {
    TiledArguments pass{a, nameBuffers(routine, buffers), Buffer{workspace}};
    if (a.masked) {
      Staging staging{a, pass.buffers, Buffer{workspace + rowBytes}};
      sorting.enqueue(&staging, stream);
      pass.staged = staging.staged;
    }
    for (const auto &[result, launch] : products) {
      Arguments arguments = argumentsFor(pass, result);
      launch.enqueue(&arguments, stream);
    }
    for (const AttentionLaunch &launch : rest)
      launch.enqueue(&pass, stream);
  };
  return {run, rowBytes + (a.masked ? a.samples * sizeof(StagedSample) : 0), "Hopper kernels",
          products.size() + rest.size() + a.masked};
}

} // namespace gpipe::runtime::cuda
