#include "cuda/attention/Bias.h"
#include "gpipe/kernels.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace gpipe::runtime::cuda {
namespace {

using gpipe::cuda::maximum;

constexpr int kWarp = 32, kRowsABlock = 4;

/// Far enough down to leave no probability, and well within the range of float16.
constexpr float kFloor = -30000;

/// A warp takes a row.
template <typename T>
__global__ void convertBias(BiasConversion c) {
  const gpipe_attention &a = c.attention;
  for (gpipe_int i = threadIdx.x; blockIdx.x == 0 && i < c.counted; i += blockDim.x) {
    c.queryCounts[i] = static_cast<int>(a.queries);
    c.keyCounts[i] = static_cast<int>(a.keys);
  }

  gpipe_int row = static_cast<gpipe_int>(blockIdx.x) * kRowsABlock + threadIdx.x / kWarp;
  if (row >= c.samples * c.heads * a.queries)
    return;
  gpipe_int lane = threadIdx.x % kWarp, query = row % a.queries,
            head = c.firstHead + row / a.queries % c.heads,
            sample = c.firstSample + row / a.queries / c.heads;
  gpipe_int seen = isCausal(a) && query < a.keys ? query + 1 : a.keys;
  const float *source = c.bias + sample * a.bias.sample_stride + head * a.bias.head_stride +
                        query * a.bias.position_stride;

  float largest = -INFINITY;
  for (gpipe_int key = lane; key < seen; key += kWarp)
    largest = maximum(largest, source[key]);
  largest = gpipe::cuda::reduceRow<kWarp, float, maximum>(largest);
  if (c.statistics && lane == 0)
    c.statistics[biasMaximumIndex(a, sample, head, query)] = largest;

  T *result = static_cast<T *>(c.result) + row * a.keys;
  for (gpipe_int key = lane; key < a.keys; key += kWarp)
    result[key] =
        T(key >= seen || largest < kWhollyMasked ? 0.0F : maximum(source[key] - largest, kFloor));
}

} // namespace

AttentionLaunch planBiasConversion(const BiasConversion &c) {
  return {c.type == GPIPE_BF16 ? GPIPE_ENTRY(&convertBias<__nv_bfloat16>)
                               : GPIPE_ENTRY(&convertBias<__half>),
          (c.samples * c.heads * c.attention.queries + kRowsABlock - 1) / kRowsABlock,
          kWarp * kRowsABlock};
}

} // namespace gpipe::runtime::cuda
