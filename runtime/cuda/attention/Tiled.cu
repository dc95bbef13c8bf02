// The small kernels before and after those that multiply tiles.

#include "cuda/attention/Head.cuh"
#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {
namespace {

using namespace tiles;

constexpr int kRowLanes = 16, kBlocksAGap = 8;

gpipe_int blocksFor(gpipe_int items) {
  return std::min<gpipe_int>((items + kThreads - 1) / kThreads, 1 << 20);
}

/// The softmax's gradient needs each row's sum of probabilities times their gradients, which equals
/// that of the output times its gradient.
__global__ void __launch_bounds__(kThreads) multiplyOutputRows(TiledArguments arguments) {
  const gpipe_attention &a = arguments.attention;
  gpipe_int row = (static_cast<gpipe_int>(blockIdx.x) * kThreads + threadIdx.x) / kRowLanes;
  gpipe_int query = peel(row, a.queries), number = peel(row, a.heads);
  Head head(arguments, row < a.samples ? row : 0, number);
  bool isThere = row < a.samples && query >= head.queries.span.first &&
                 query < head.queries.end() && !head.isLeftOut();
  Matrix rows = head.outputGrad(static_cast<int>(query));
  float product = 0;
  withElements(rows.type, rows.data, [&]<typename T>(const T *gradient) {
    for (int column = static_cast<int>(threadIdx.x) % kRowLanes; isThere && column < rows.columns;
         column += kRowLanes)
      product += static_cast<float>(
                     static_cast<const T *>(arguments.buffers.output)[rows.offset + column]) *
                 static_cast<float>(gradient[rows.offset + column]);
  });
  product = gpipe::cuda::reduceRow<kRowLanes, float, gpipe::cuda::sum>(product);
  if (isThere && threadIdx.x % kRowLanes == 0)
    arguments.workspace[head.rowIndex(static_cast<int>(query))] = product;
}

/// Finishes the gradient of a relative bias, where each distance lies in up to two diagonals of
/// tiles. Any other starts at zero.
__global__ void __launch_bounds__(kThreads) collectBiasGradient(TiledArguments arguments) {
  const gpipe_attention &a = arguments.attention;
  forEachItem(a.samples * biasRowsOf(a) * a.heads * biasWidthOf(a), [&](gpipe_int item) {
    float sum = 0;
    if (gpipe_int rest = item; hasRelativeBias(a)) {
      gpipe_int entry = peel(rest, biasWidthOf(a)), diagonals = tileDiagonalsOf(a);
      Head head(arguments, rest / a.heads, 0);
      const float *parts =
          arguments.workspace + a.samples * a.heads * a.queries + rest * diagonals * kThreads;
      // Counted from the first entry of the first diagonal's part.
      gpipe_int place = entry - (a.queries - 1) - head.keys.span.first + head.queries.span.first +
                        (a.queries - 1) / kTile * kTile + kTile;
      for (gpipe_int diagonal = place / kTile - 1; place >= 0 && diagonal <= place / kTile;
           ++diagonal)
        sum += diagonal >= 0 && diagonal < diagonals
                   ? parts[diagonal * kThreads + place - diagonal * kTile]
                   : 0.0F;
    }
    arguments.buffers.biasGrad[item] = sum;
  });
}

__global__ void __launch_bounds__(kThreads) clearGaps(TiledArguments arguments) {
  const gpipe_attention &a = arguments.attention;
  const AttentionBuffers &buffers = arguments.buffers;
  unsigned gap = blockIdx.x / kBlocksAGap;
  auto clear = [&](void *tensor, const gpipe_span *spans, gpipe_int width) {
    if (!spans)
      return;
    gpipe_int first = gap == 0 ? 0 : spans[gap - 1].row + spans[gap - 1].count;
    withElements(buffers.type, tensor, [&]<typename T>(T *elements) {
      for (gpipe_int at = first * width + blockIdx.x % kBlocksAGap * kThreads + threadIdx.x;
           at < spans[gap].row * width; at += kBlocksAGap * kThreads)
        elements[at] = T(0.0F);
    });
  };
  if (!buffers.qGrad)
    return clear(buffers.output, buffers.querySpans, a.heads * a.value_depth);
  clear(buffers.qGrad, buffers.querySpans, a.heads * a.depth);
  clear(buffers.kGrad, buffers.keySpans, a.key_heads * a.depth);
  clear(buffers.vGrad, buffers.keySpans, a.key_heads * a.value_depth);
}

} // namespace

AttentionLaunches planGaps(const gpipe_attention &a) {
  if (a.query_rows == 0 && a.key_rows == 0)
    return {};
  return {{GPIPE_ENTRY(&clearGaps), (a.samples + 1) * kBlocksAGap, kThreads}};
}

AttentionLaunches planTiled(const gpipe_attention &a, gpipe_type type, bool isBackward) {
  AttentionLaunches launches = planGaps(a);
  auto collectIf = [&](bool isTime) {
    if (isBackward && a.trains_bias && isTime)
      launches.emplace_back(GPIPE_ENTRY(&collectBiasGradient),
                            blocksFor(a.samples * biasRowsOf(a) * a.heads * biasWidthOf(a)),
                            kThreads);
  };
  if (isBackward)
    launches.emplace_back(GPIPE_ENTRY(&multiplyOutputRows),
                          (a.samples * a.heads * a.queries * kRowLanes + kThreads - 1) / kThreads,
                          kThreads);
  collectIf(!hasRelativeBias(a));
  for (const AttentionLaunch &launch :
       (type != GPIPE_F32 && hasTensorTiles() ? planTensorTiles : planScalarTiles)(a, isBackward))
    launches.push_back(launch);
  collectIf(hasRelativeBias(a));
  return launches;
}

} // namespace gpipe::runtime::cuda
