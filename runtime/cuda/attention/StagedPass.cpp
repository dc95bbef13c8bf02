#include "cuda/attention/StagedPass.h"

#include "core/Operands.h"
#include "gpipe/contract/CudaLimits.h"

#include <climits>

namespace gpipe::runtime::cuda {

static Staging stagingOf(const gpipe_attention &a, gpipe_type type, CallSize size) {
  auto side = [&](gpipe_int heads, gpipe_int length) {
    gpipe_int block = size.block > 0 ? size.block : length;
    return StagedSide{.heads = heads, .block = block, .blocks = (length + block - 1) / block};
  };
  return {.attention = a,
          .buffers = {.type = type},
          .samples = size.samples,
          .queries = side(size.keyHeads * (a.heads / a.key_heads), a.queries),
          .keys = side(size.keyHeads, a.keys)};
}

StagedPass::StagedPass(Libraries &libraries, const gpipe_routine &routine, const gpipe_attention &a,
                       bool isBackward, CallSize size)
    : routine(routine), stream(libraries.stream), isBackward(isBackward),
      shape(stagingOf(a, attentionType(routine), size)), sorting(planSorting(shape)),
      copyIn(planCopyIn(shape)), summing(planSumming(shape)), copyOut(planCopyOut(shape)),
      tiled(planTiled(a, attentionType(routine), isBackward)) {
  checkGrid(shape.samples, shape.queries.heads);
  GraphRequest request = requestFor(libraries);
  onDiagonal = findOrPlan(libraries.dnn(), request);
  request.causal &= !hasBlocks();
  offDiagonal = findOrPlan(libraries.dnn(), request);
}

size_t StagedPass::place(Staging &s, std::byte *workspace) const {
  const gpipe_attention &a = s.attention;
  size_t used = isBackward ? alignedPart(tiledWorkspaceFloats(a) * sizeof(float)) : 0;
  auto take = [&](gpipe_int bytes) {
    size_t start = std::exchange(used, used + alignedPart(bytes));
    return Buffer{bytes > 0 && workspace ? workspace + start : nullptr};
  };
  s.staged = take(a.samples * static_cast<gpipe_int>(sizeof(StagedSample)));
  for (StagedSide *side : {&s.queries, &s.keys}) {
    side->counts = take(4 * side->blocks * countsInBlock(s.samples));
    for (int which : {0, 1}) {
      gpipe_int inBlock =
          s.samples * side->heads * side->block * (which == 0 ? a.depth : a.value_depth);
      bool hasGradient = isBackward && (side == &s.keys || which == 0);
      side->tensors[which] = take(2 * side->blocks * inBlock);
      side->gradients[which] = take(hasGradient ? 2 * inBlock : 0);
      side->sums[which] = take(hasGradient && hasBlocks() ? 4 * side->blocks * inBlock : 0);
    }
  }
  gpipe_int rows = s.queries.blocks * s.samples * s.queries.heads * s.queries.block;
  s.outputGrad = take(isBackward ? 2 * rows * a.value_depth : 0);
  s.logSums = take(4 * rows);
  return used;
}

GraphRequest StagedPass::requestFor(const Libraries &libraries) const {
  const gpipe_attention &a = shape.attention;
  auto tensor = [&](const StagedSide &side, gpipe_int depth) {
    if (shape.samples * side.heads * side.block * depth > INT_MAX)
      throw TooLarge("cuDNN needs tensors of fewer than 2^31 elements");
    return GraphTensor{{shape.samples, side.heads, side.block, depth},
                       {side.heads * side.block * depth, side.block * depth, depth, 1}};
  };
  GraphTensor counts{{shape.samples, 1, 1, 1}, {1, 1, 1, 1}};
  std::map<Role, GraphTensor> tensors{{Role::Q, tensor(shape.queries, a.depth)},
                                      {Role::K, tensor(shape.keys, a.depth)},
                                      {Role::V, tensor(shape.keys, a.value_depth)},
                                      {Role::Output, tensor(shape.queries, a.value_depth)},
                                      {Role::QueryCounts, counts},
                                      {Role::KeyCounts, counts}};
  if (a.trains || isBackward)
    tensors[Role::Statistics] = tensor(shape.queries, 1);
  if (isBackward)
    for (auto [gradient, own] : {std::pair{Role::OutputGrad, Role::Output},
                                 {Role::QGrad, Role::Q},
                                 {Role::KGrad, Role::K},
                                 {Role::VGrad, Role::V}})
      tensors[gradient] = tensors[own];
  Staging placed = shape;
  size_t own = place(placed, nullptr);
  if (own > libraries.options.workspaceLimit)
    throw TooLarge("copies of the operands need more workspace than the limit");
  return {.tensors = tensors,
          .bfloat16 = shape.buffers.type == GPIPE_BF16,
          .causal = isCausal(a),
          .deterministic = isBackward && !libraries.options.autotune,
          .scale = a.scale,
          .workspaceLimit = libraries.options.workspaceLimit - own};
}

void StagedPass::execute(const Staging &s, std::byte *workspace) const {
  const gpipe_attention &a = s.attention;
  auto inBlock = [&](void *copy, const StagedSide &side, gpipe_int rowBytes) -> void * {
    gpipe_int block = &side == &s.keys ? s.keyBlock : s.queryBlock;
    return static_cast<std::byte *>(copy) + block * s.samples * side.heads * side.block * rowBytes;
  };
  std::map<Role, void *> pointers{
      {Role::Q, inBlock(s.queries.tensors[0], s.queries, 2 * a.depth)},
      {Role::K, inBlock(s.keys.tensors[0], s.keys, 2 * a.depth)},
      {Role::V, inBlock(s.keys.tensors[1], s.keys, 2 * a.value_depth)},
      {Role::Output, inBlock(s.queries.tensors[1], s.queries, 2 * a.value_depth)},
      {Role::QueryCounts, s.queries.counts + s.queryBlock * countsInBlock(s.samples)},
      {Role::KeyCounts, s.keys.counts + s.keyBlock * countsInBlock(s.samples)}};
  if (a.trains || isBackward)
    pointers[Role::Statistics] = inBlock(s.logSums, s.queries, sizeof(float));
  if (isBackward)
    pointers.insert({{Role::OutputGrad, inBlock(s.outputGrad, s.queries, 2 * a.value_depth)},
                     {Role::QGrad, s.queries.gradients[0]},
                     {Role::KGrad, s.keys.gradients[0]},
                     {Role::VGrad, s.keys.gradients[1]}});
  (s.queryBlock == s.keyBlock ? onDiagonal : offDiagonal)->execute(pointers, workspace);
}

void StagedPass::run(void *const *buffers, std::byte *workspace) const {
  const gpipe_attention &a = shape.attention;
  Staging s = shape;
  s.buffers = nameBuffers(routine, buffers);
  size_t own = place(s, workspace);
  sorting.enqueue(&s, stream);
  for (s.firstSample = 0; s.firstSample < a.samples; s.firstSample += s.samples)
    for (s.keys.firstHead = 0; s.keys.firstHead < a.key_heads; s.keys.firstHead += s.keys.heads) {
      s.queries.firstHead = s.keys.firstHead * (a.heads / a.key_heads);
      copyIn.enqueue(&s, stream);
      for (s.queryBlock = 0; s.queryBlock < s.queries.blocks; ++s.queryBlock)
        for (s.keyBlock = 0;
             s.keyBlock < s.keys.blocks && (!isCausal(a) || s.keyBlock <= s.queryBlock);
             ++s.keyBlock) {
          execute(s, workspace + own);
          if (hasBlocks())
            summing.enqueue(&s, stream);
        }
      copyOut.enqueue(&s, stream);
    }
  TiledArguments arguments{a, s.buffers, reinterpret_cast<float *>(workspace), s.staged};
  for (const AttentionLaunch &launch : tiled)
    launch.enqueue(&arguments, stream);
}

size_t StagedPass::workspaceBytes() const {
  Staging placed = shape;
  return place(placed, nullptr) + std::max(onDiagonal->workspaceBytes, offDiagonal->workspaceBytes);
}

std::string StagedPass::method() const {
  return concat("cuDNN fused attention, ", onDiagonal->engine, ", on copies",
                hasBlocks() ? concat(", in blocks of ", shape.keys.block) : "");
}

gpipe_int StagedPass::calls() const {
  gpipe_int groups =
      shape.attention.samples / shape.samples * (shape.attention.key_heads / shape.keys.heads);
  return std::ssize(tiled) + 2 * groups * (1 + shape.queries.blocks * shape.keys.blocks);
}

} // namespace gpipe::runtime::cuda
