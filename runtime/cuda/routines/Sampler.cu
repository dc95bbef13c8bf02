// Picks a token from each row of logits, with a block for each. core/Sampling.h has the method.

#include "core/Sampling.h"
#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {
namespace {

using gpipe::cuda::maximum;
using gpipe::cuda::minimum;
using gpipe::cuda::reduceRow;
using gpipe::cuda::sum;

constexpr int kSamplerThreads = 512;

__global__ void __launch_bounds__(kSamplerThreads, 1)
    sampleRows(const float *logits, const Draw *draws, int64_t *tokens, int words) {
  const float *row = logits + static_cast<gpipe_int>(blockIdx.x) * words;
  const Draw draw = draws[blockIdx.x];
  float largest = -INFINITY;
#pragma unroll 8
  for (int token = threadIdx.x; token < words; token += kSamplerThreads)
    largest = maximum(largest, row[token]);
  largest = reduceRow<kSamplerThreads, float, maximum<float>>(largest);
  if (!(fabsf(largest) < INFINITY)) {
    if (threadIdx.x == 0)
      tokens[blockIdx.x] = -1;
    return;
  }

  bool isGreedy = draw.temperature == 0;
  auto tallyUpTo = [&](float reach) {
    TokenTally own{};
#pragma unroll 8
    for (int token = threadIdx.x; token < words; token += kSamplerThreads)
      if (float distance = largest - row[token]; distance <= reach) {
        own.count += 1;
        own.weight += expf(-distance / draw.temperature);
      }
    own.count = reduceRow<kSamplerThreads, float, sum<float>>(own.count);
    own.weight = reduceRow<kSamplerThreads, float, sum<float>>(own.weight);
    return own;
  };
  float reach = isGreedy ? 0 : reachOf(draw, tallyUpTo), best = 0;
  int winner = words;
#pragma unroll 4
  for (int token = threadIdx.x; token < words; token += kSamplerThreads)
    if (float distance = largest - row[token]; distance <= reach)
      if (float score =
              isGreedy ? 1 : raceScore(draw, token, expf(-distance / draw.temperature), best);
          score > best) {
        best = score;
        winner = token;
      }
  bool wins = best == reduceRow<kSamplerThreads, float, maximum<float>>(best);
  winner = reduceRow<kSamplerThreads, int, minimum<int>>(wins ? winner : words);
  if (threadIdx.x == 0)
    tokens[blockIdx.x] = winner;
}

} // namespace

Routine prepareSampler(cudaStream_t stream, const gpipe_sampler &sampler) {
  auto launch = loadKernel(sampleRows, sampler.rows * kSamplerThreads, stream, kSamplerThreads);
  return {[=](void *const *b, std::byte *) {
    launch(Buffer{b[0]}, Buffer{b[1]}, Buffer{b[2]}, static_cast<int>(sampler.words));
  }};
}

} // namespace gpipe::runtime::cuda
