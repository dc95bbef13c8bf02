#include "cuda/attention/Head.cuh"
#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {
namespace {

using tiles::kThreads;

constexpr int kWidth = kAttentionVector;
using Vector = Pack<uint16_t, kWidth>;

__global__ void __launch_bounds__(kThreads) sortSamples(Staging s) {
  const gpipe_attention &a = s.attention;
  SampleRows queries(s.buffers.querySpans, a.queries, blockIdx.x),
      keys(s.buffers.keySpans, a.keys, blockIdx.x);
  Range run{keys.span.first, keys.end()}, odd{};
  if (a.masked) {
    const float *mask = s.buffers.mask + blockIdx.x * a.mask.sample_stride;
    run = tiles::hullOf(run, [&](int key) { return !(mask[key] <= kHiding); });
    odd = tiles::hullOf(run, [&](int key) { return mask[key] != 0; });
  }
  // cuDNN's causal mask starts in the corner. Blind queries get zeros.
  int firstQuery = isCausal(a) ? run.first : queries.span.first;
  bool hasBlind =
      queries.span.first + a.ahead < run.first || queries.end() - 1 - a.behind >= run.end;
  bool isPlain =
      odd.first == odd.end && firstQuery < queries.end() && (!hasBlind || (a.safe && !a.leaks));
  if (threadIdx.x == 0)
    s.staged[blockIdx.x] =
        isPlain && run.first < run.end
            ? StagedSample{firstQuery, queries.end() - firstQuery, run.first, run.end - run.first}
            : StagedSample{};
}

/// A row of one side's copies.
struct StagedRow {
  /// `position` counts from the start of the copies.
  __device__ StagedRow(const Staging &s, bool ofKeys, gpipe_int ownSample, gpipe_int ownHead,
                       gpipe_int position)
      : sample(s.firstSample + ownSample), staged(s.staged[sample]),
        rows(ofKeys ? s.buffers.keySpans : s.buffers.querySpans,
             ofKeys ? s.attention.keys : s.attention.queries, sample) {
    const StagedSide &side = ofKeys ? s.keys : s.queries;
    head = side.firstHead + ownHead;
    inSample = (ofKeys ? staged.firstKey : staged.firstQuery) + position;
    isThere = position >= 0 && position < (ofKeys ? staged.keys : staged.queries) &&
              inSample >= rows.span.first;
    index = ((position / side.block * s.samples + ownSample) * side.heads + ownHead) * side.block +
            position % side.block;
  }

  __device__ RowStatistics &statistics(const Staging &s) const {
    return reinterpret_cast<RowStatistics *>(
        s.buffers.statistics)[(sample * s.attention.heads + head) * s.attention.queries + inSample];
  }

  gpipe_int sample;
  StagedSample staged;
  SampleRows rows;
  gpipe_int head, inSample, index;
  bool isThere;
};

/// Calls `visit` with a sample, a head, a position below `length`, and the first of some columns.
template <typename Visit>
__device__ __forceinline__ void forEachVector(const Staging &s, const StagedSide &side,
                                              gpipe_int length, gpipe_int depth, Visit visit) {
  forEachItem(s.samples * length * side.heads * (depth / kWidth), [&](gpipe_int item) {
    gpipe_int column = peel(item, depth / kWidth) * kWidth, head = peel(item, side.heads),
              position = peel(item, length);
    visit(item, head, position, column);
  });
}

__device__ __forceinline__ Vector &vectorAt(void *tensor, gpipe_int offset) {
  return *reinterpret_cast<Vector *>(static_cast<uint16_t *>(tensor) + offset);
}

/// Without a `layout`, `from` is contiguous.
__device__ __forceinline__ void copyTensorIn(const Staging &s, bool ofKeys, void *from,
                                             const gpipe_heads *layout, gpipe_int depth, void *to,
                                             float *sums) {
  const StagedSide &side = ofKeys ? s.keys : s.queries;
  forEachVector(s, side, side.blocks * side.block, depth,
                [&](gpipe_int sample, gpipe_int head, gpipe_int position, gpipe_int column) {
                  StagedRow row(s, ofKeys, sample, head, position);
                  gpipe_int offset = row.rows.offsetOf(
                      layout ? *layout : row.rows.contiguous(s.attention.heads, depth),
                      row.inSample, row.head);
                  vectorAt(to, row.index * depth + column) =
                      row.isThere ? vectorAt(from, offset + column) : Vector{};
                  if (sums)
                    gpipe::cuda::store(sums + row.index * depth + column, Pack<float, kWidth>{});
                  if (to == s.outputGrad && column == 0)
                    s.logSums[row.index] =
                        row.isThere ? row.statistics(s).maximum : kSilencingLogSum;
                });
}

/// A block that a sample does not reach still gets one row, since not every release takes none.
__device__ __forceinline__ void countRows(const Staging &s, const StagedSide &side,
                                          int StagedSample::*length) {
  forEachItem(side.blocks * s.samples, [&](gpipe_int item) {
    gpipe_int block = item / s.samples, sample = item % s.samples;
    gpipe_int left = s.staged[s.firstSample + sample].*length - block * side.block;
    side.counts[block * countsInBlock(s.samples) + sample] =
        static_cast<int>(left < 1 ? 1 : gpipe::cuda::minimum(left, side.block));
  });
}

__global__ void __launch_bounds__(kThreads) copyIn(Staging s) {
  const gpipe_attention &a = s.attention;
  countRows(s, s.queries, &StagedSample::queries);
  countRows(s, s.keys, &StagedSample::keys);
  copyTensorIn(s, false, s.buffers.q, &a.q, a.depth, s.queries.tensors[0], s.queries.sums[0]);
  copyTensorIn(s, true, s.buffers.k, &a.k, a.depth, s.keys.tensors[0], s.keys.sums[0]);
  copyTensorIn(s, true, s.buffers.v, &a.v, a.value_depth, s.keys.tensors[1], s.keys.sums[1]);
  if (!s.outputGrad)
    return;
  copyTensorIn(s, false, s.buffers.output, nullptr, a.value_depth, s.queries.tensors[1], nullptr);
  copyTensorIn(s, false, s.buffers.outputGrad, nullptr, a.value_depth, s.outputGrad, nullptr);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) addToSums(Staging s) {
  auto add = [&](bool ofKeys, int which, gpipe_int depth) {
    const StagedSide &side = ofKeys ? s.keys : s.queries;
    gpipe_int first = (ofKeys ? s.keyBlock : s.queryBlock) * side.block;
    forEachVector(s, side, side.block, depth,
                  [&](gpipe_int sample, gpipe_int head, gpipe_int position, gpipe_int column) {
                    StagedRow row(s, ofKeys, sample, head, first + position);
                    if (!row.isThere || row.staged.queries <= s.queryBlock * s.queries.block ||
                        row.staged.keys <= s.keyBlock * s.keys.block)
                      return;
                    float *sum = side.sums[which] + row.index * depth + column;
                    Pack<float, kWidth> values = gpipe::cuda::load<kWidth>(sum);
                    values += gpipe::cuda::load<kWidth>(
                        static_cast<const T *>(side.gradients[which]) +
                        (row.index - first * s.samples * side.heads) * depth + column);
                    gpipe::cuda::store(sum, values);
                  });
  };
  add(false, 0, s.attention.depth);
  add(true, 0, s.attention.depth);
  add(true, 1, s.attention.value_depth);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) copyOut(Staging s) {
  const gpipe_attention &a = s.attention;
  auto copy = [&](bool ofKeys, void *from, const float *sums, gpipe_int depth, void *to) {
    forEachVector(
        s, ofKeys ? s.keys : s.queries, ofKeys ? a.keys : a.queries, depth,
        [&](gpipe_int sample, gpipe_int head, gpipe_int position, gpipe_int column) {
          const StagedSample &staged = s.staged[s.firstSample + sample];
          StagedRow row(s, ofKeys, sample, head,
                        position - (ofKeys ? staged.firstKey : staged.firstQuery));
          if (staged.keys == 0 || position < row.rows.span.first || position >= row.rows.end())
            return;
          Pack<T, kWidth> values{};
          if (gpipe_int at = row.index * depth + column; row.isThere)
            values = sums ? convert<T>(gpipe::cuda::load<kWidth>(sums + at))
                          : gpipe::cuda::load<kWidth>(static_cast<const T *>(from) + at);
          gpipe_int offset = row.rows.offsetOf(
              row.rows.contiguous(ofKeys ? a.key_heads : a.heads, depth), position, row.head);
          gpipe::cuda::store(static_cast<T *>(to) + offset + column, values);
          if (!s.outputGrad && a.trains && column == 0 && row.isThere)
            row.statistics(s) = {s.logSums[row.index], 1};
        });
  };
  if (!s.outputGrad)
    return copy(false, s.queries.tensors[1], nullptr, a.value_depth, s.buffers.output);
  copy(false, s.queries.gradients[0], s.queries.sums[0], a.depth, s.buffers.qGrad);
  copy(true, s.keys.gradients[0], s.keys.sums[0], a.depth, s.buffers.kGrad);
  copy(true, s.keys.gradients[1], s.keys.sums[1], a.value_depth, s.buffers.vGrad);
}

AttentionLaunch overRows(const void *entry, const Staging &s, gpipe_int blocks) {
  gpipe_int vectors =
      s.samples * s.queries.heads * blocks * s.queries.block * s.attention.depth / kWidth;
  return {entry, std::min<gpipe_int>((vectors + kThreads - 1) / kThreads, 1 << 16), kThreads};
}

} // namespace

AttentionLaunch planSorting(const Staging &s) {
  return {GPIPE_ENTRY(&sortSamples), s.attention.samples, kThreads};
}

AttentionLaunch planCopyIn(const Staging &s) {
  return overRows(GPIPE_ENTRY(&copyIn), s, s.queries.blocks);
}

AttentionLaunch planSumming(const Staging &s) {
  return overRows(s.buffers.type == GPIPE_BF16 ? GPIPE_ENTRY(&addToSums<__nv_bfloat16>)
                                               : GPIPE_ENTRY(&addToSums<__half>),
                  s, 1);
}

AttentionLaunch planCopyOut(const Staging &s) {
  return overRows(s.buffers.type == GPIPE_BF16 ? GPIPE_ENTRY(&copyOut<__nv_bfloat16>)
                                               : GPIPE_ENTRY(&copyOut<__half>),
                  s, s.queries.blocks);
}

} // namespace gpipe::runtime::cuda
