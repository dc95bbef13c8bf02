#include "cuda/attention/Fused.h"

#include "core/Operands.h"
#include "cuda/attention/Bias.h"
#include "cuda/attention/Tiled.h"
#include "gpipe/contract/CudaLimits.h"

#include "cuda/attention/Plans.h"
#include "cuda/attention/StagedPass.h"
#include <algorithm>
#include <climits>
#include <optional>

namespace gpipe::runtime::cuda {
namespace {

enum Axis : uint8_t { Samples, Heads, Positions };

/// The tensors of a pass that lie in the routine's own buffers.
std::map<Role, GraphTensor> describeBuffers(const gpipe_attention &a, bool backward) {
  auto strided = [&](const gpipe_heads &at, gpipe_int heads, gpipe_int positions, gpipe_int depth) {
    return GraphTensor{{a.samples, heads, positions, depth},
                       {at.sample_stride, at.head_stride, at.position_stride, 1}};
  };
  auto contiguous = [&](gpipe_int heads, gpipe_int positions, gpipe_int depth) {
    return strided({0, positions * heads * depth, heads * depth, depth}, heads, positions, depth);
  };
  std::map<Role, GraphTensor> tensors{
      {Role::Q, strided(a.q, a.heads, a.queries, a.depth)},
      {Role::K, strided(a.k, a.key_heads, a.keys, a.depth)},
      {Role::V, strided(a.v, a.key_heads, a.keys, a.value_depth)},
      {Role::Output, contiguous(a.heads, a.queries, a.value_depth)}};
  if (a.trains || backward)
    tensors[Role::Statistics] =
        strided({0, a.heads * a.queries, 1, a.queries}, a.heads, a.queries, 1);
  if (backward) {
    tensors[Role::OutputGrad] = tensors[Role::Output];
    tensors[Role::QGrad] = contiguous(a.heads, a.queries, a.depth);
    tensors[Role::KGrad] = contiguous(a.key_heads, a.keys, a.depth);
    tensors[Role::VGrad] = contiguous(a.key_heads, a.keys, a.value_depth);
  }
  return tensors;
}

/// cuDNN checks the stride of an axis of size 1 too, so give it the one of a contiguous tensor.
void mendUnusedStrides(GraphTensor &tensor) {
  auto &[sizes, strides] = tensor;
  int64_t span = sizes.back();
  for (Axis axis : {Positions, Heads, Samples})
    if (sizes[axis] > 1)
      span = std::max(span, sizes[axis] * strides[axis]);
  for (Axis axis : {Positions, Heads})
    if (sizes[axis] == 1 && (strides[axis] <= 0 || strides[axis] % kAttentionVector != 0))
      strides[axis] = sizes.back();
  if (sizes[Samples] == 1)
    strides[Samples] = span;
  if (span > INT_MAX)
    throw TooLarge("cuDNN needs tensors of fewer than 2^31 elements");
}

/// A pass on the routine's own buffers, as equal calls.
class FusedPass {
public:
  FusedPass(Libraries &libraries, const gpipe_routine &routine, const gpipe_attention &a,
            bool backward, CallSize size)
      : routine(routine), a(a), stream(libraries.stream), samples(size.samples),
        heads(size.keyHeads * (a.heads / a.key_heads)), whole(describeBuffers(a, backward)),
        afterwards(planGaps(routine.attention)) {
    checkGrid(samples, heads);
    if (a.biased && !backward)
      afterwards.push_back(planTiled(a, attentionType(routine), backward).front());
    GraphRequest request{.tensors = whole,
                         .bfloat16 = attentionType(routine) == GPIPE_BF16,
                         .causal = isCausal(a),
                         .deterministic = backward && !libraries.options.autotune,
                         .scale = a.scale};
    for (auto &[role, tensor] : request.tensors) {
      tensor.sizes[Samples] = samples;
      tensor.sizes[Heads] = tensor.sizes[Heads] * heads / a.heads;
      mendUnusedStrides(tensor);
    }
    if (request.tensors.contains(Role::Statistics)) {
      request.tensors[Role::Statistics].strides = {heads * a.queries, a.queries, 1, 1};
      if (calls() > 1 && samples * heads * a.queries % 4 != 0)
        throw TooLarge("cuDNN needs more workspace than the limit");
    }
    if (a.biased)
      addBias(request, backward);
    if (ownBytes() > libraries.options.workspaceLimit)
      throw TooLarge("the bias in 16 bits needs more workspace than the limit");
    request.workspaceLimit = libraries.options.workspaceLimit - ownBytes();
    plan = findOrPlan(libraries.dnn(), request);
  }

  void run(void *const *buffers, std::byte *workspace) const {
    AttentionBuffers named = nameBuffers(routine, buffers);
    bool forward = routine.function == GPIPE_ATTENTION;
    BiasConversion bias = conversion;
    bias.bias = named.bias;
    bias.statistics = forward ? named.statistics : nullptr;
    bias.result = workspace;
    bias.queryCounts = reinterpret_cast<int *>(workspace + biasBytes);
    bias.keyCounts = reinterpret_cast<int *>(workspace + biasBytes + countBytes);

    for (gpipe_int call = 0; call < calls(); ++call) {
      gpipe_int sample = call / (a.heads / heads) * samples, head = call * heads % a.heads;
      std::map<Role, void *> pointers = locate(named, sample, head);
      if (a.biased) {
        convertBias(bias, sample, head, /*isFirst=*/call == 0);
        pointers[Role::Bias] = bias.result;
      }
      if (bias.counted > 0)
        pointers.insert({{Role::QueryCounts, bias.queryCounts}, {Role::KeyCounts, bias.keyCounts}});
      plan->execute(pointers, workspace + ownBytes());
    }
    TiledArguments arguments{routine.attention, named, nullptr, nullptr, /*mendsMaskedRows=*/true};
    for (const AttentionLaunch &launch : afterwards)
      launch.enqueue(&arguments, stream);
  }

  size_t workspaceBytes() const { return ownBytes() + plan->workspaceBytes; }

  std::string method() const {
    return concat("cuDNN fused attention, ", plan->engine,
                  calls() > 1 ? concat(", in ", calls(), " calls") : "");
  }

  gpipe_int calls() const { return a.samples / samples * (a.heads / heads); }

private:
  size_t ownBytes() const { return biasBytes + 2 * countBytes; }

  void addBias(GraphRequest &request, bool backward) {
    conversion = {.attention = a,
                  .type = attentionType(routine),
                  .samples = a.bias.sample_stride == 0 ? 1 : samples,
                  .heads = a.bias.head_stride == 0 ? 1 : heads};
    gpipe_int scores = a.queries * a.keys;
    request.tensors[Role::Bias] = {{conversion.samples, conversion.heads, a.queries, a.keys},
                                   {conversion.heads * scores, scores, a.keys, 1}};
    biasBytes = alignedPart(conversion.samples * conversion.heads * scores * 2);
    if (biasBytes / 2 > INT_MAX)
      throw TooLarge("cuDNN needs tensors of fewer than 2^31 elements");

    // On Hopper, a backward pass with a bias scores the keys that pad a half-filled tile as 0,
    // which overflows to NaN in a row of very low scores. A padding mask hides them.
    if (backward && a.keys % 128 == 64) {
      conversion.counted = samples;
      countBytes = alignedPart(samples * sizeof(int));
      for (Role role : {Role::QueryCounts, Role::KeyCounts})
        request.tensors[role] = {{samples, 1, 1, 1}, {1, 1, 1, 1}};
    }
  }

  /// Converts the part of the bias for a call, unless the last call left it in the workspace.
  void convertBias(BiasConversion &bias, gpipe_int sample, gpipe_int head, bool isFirst) const {
    sample = a.bias.sample_stride == 0 ? 0 : sample;
    head = a.bias.head_stride == 0 ? 0 : head;
    if (!isFirst && sample == bias.firstSample && head == bias.firstHead)
      return;
    bias.firstSample = sample;
    bias.firstHead = head;
    planBiasConversion(bias).enqueue(&bias, stream);
  }

  /// Where each tensor of the call for this sample and query head starts.
  std::map<Role, void *> locate(const AttentionBuffers &named, gpipe_int sample,
                                gpipe_int head) const {
    const std::map<Role, void *> starts{{Role::Q, named.q},
                                        {Role::K, named.k},
                                        {Role::V, named.v},
                                        {Role::Output, named.output},
                                        {Role::Statistics, named.statistics},
                                        {Role::OutputGrad, named.outputGrad},
                                        {Role::QGrad, named.qGrad},
                                        {Role::KGrad, named.kGrad},
                                        {Role::VGrad, named.vGrad}};
    std::map<Role, void *> pointers;
    for (const auto &[role, tensor] : whole) {
      gpipe_int offset = sample * tensor.strides[Samples] +
                         head * tensor.sizes[Heads] / a.heads * tensor.strides[Heads];
      pointers[role] =
          static_cast<std::byte *>(starts.at(role)) + offset * (role == Role::Statistics ? 4 : 2);
    }
    return pointers;
  }

  const gpipe_routine &routine;
  gpipe_attention a;
  cudaStream_t stream;
  /// The samples and query heads of one call.
  gpipe_int samples, heads;
  std::map<Role, GraphTensor> whole;
  AttentionLaunches afterwards;
  BiasConversion conversion{};
  size_t biasBytes = 0, countBytes = 0;
  std::shared_ptr<const GraphPlan> plan;
};

/// With all rows live, packed samples lie as those that are not packed do.
gpipe_attention unpackedIfWhole(const gpipe_routine &routine) {
  gpipe_attention a = routine.attention;
  if (routine.bound.capacity == 0 || routine.bound.rows < routine.bound.capacity)
    return a;
  if (std::exchange(a.query_rows, 0) > 0)
    a.q.sample_stride = a.queries * a.q.position_stride;
  if (std::exchange(a.key_rows, 0) > 0)
    for (gpipe_heads *layout : {&a.k, &a.v})
      layout->sample_stride = a.keys * layout->position_stride;
  return a;
}

/// The backward pass has the tighter limits, so it comes first. A routine holds on to the plan of
/// the other pass, for that pass to find.
template <typename Pass>
Routine planBoth(Libraries &libraries, const gpipe_routine &routine, const gpipe_attention &a) {
  auto plan = [&](bool isBackward) {
    return planLargest<Pass>(a, isBackward && std::is_same_v<Pass, StagedPass>, libraries, routine,
                             a, isBackward);
  };
  bool isBackward = routine.function == GPIPE_ATTENTION_GRAD;
  std::optional<Pass> backward;
  if (isBackward || a.trains)
    backward.emplace(plan(true));
  Pass forward = plan(false);
  const Pass &own = isBackward ? *backward : forward;
  return {[=](void *const *buffers, std::byte *workspace) {
            (isBackward ? *backward : forward).run(buffers, workspace);
          },
          own.workspaceBytes(), own.method(), static_cast<size_t>(own.calls())};
}

} // namespace

Routine prepareFusedAttention(Libraries &libraries, const gpipe_routine &routine) {
  checkLimits(routine.attention);
  gpipe_attention a = unpackedIfWhole(routine);
  try {
    if (!needsStaging(a))
      return planBoth<FusedPass>(libraries, routine, a);
  } catch (const TooLarge &) {
    if (a.biased)
      throw;
  }
  return planBoth<StagedPass>(libraries, routine, routine.attention);
}

} // namespace gpipe::runtime::cuda
