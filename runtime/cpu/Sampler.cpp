// Picks a token from each row of logits. core/Sampling.h has the method.

#include "core/Sampling.h"
#include "cpu/Routines.h"

#include <omp.h>

namespace gpipe::runtime::cpu {
namespace {

int64_t sampleRow(std::span<const float> logits, const Draw &draw, float *weights) {
  float largest = -INFINITY;
  int hasNan = 0;
#pragma omp simd reduction(max : largest) reduction(| : hasNan)
  for (size_t token = 0; token < logits.size(); ++token) {
    largest = logits[token] > largest ? logits[token] : largest;
    hasNan |= static_cast<int>(std::isnan(logits[token]));
  }
  if (hasNan != 0 || std::isinf(largest))
    return -1;
  if (draw.temperature == 0)
    return std::ranges::find(logits, largest) - logits.begin();

  for (size_t token = 0; token < logits.size(); ++token)
    weights[token] = std::exp((logits[token] - largest) / draw.temperature);
  float reach = reachOf(draw, [&](float distance) {
    // A long sum of floats would lose its small terms.
    constexpr size_t kBlock = 1024;
    double count = 0, weight = 0;
    for (size_t first = 0; first < logits.size(); first += kBlock) {
      float ownCount = 0, ownWeight = 0;
      size_t end = std::min(first + kBlock, logits.size());
#pragma omp simd reduction(+ : ownCount, ownWeight)
      for (size_t token = first; token < end; ++token) {
        auto isKept = static_cast<float>(static_cast<int>(largest - logits[token] <= distance));
        ownCount += isKept;
        ownWeight += isKept * weights[token];
      }
      count += ownCount;
      weight += ownWeight;
    }
    return TokenTally{static_cast<float>(count), static_cast<float>(weight)};
  });
  int64_t winner = 0;
  float best = 0;
  for (uint32_t token = 0; token < logits.size(); ++token)
    if (largest - logits[token] <= reach)
      if (float score = raceScore(draw, token, weights[token], best); score > best) {
        best = score;
        winner = token;
      }
  return winner;
}

} // namespace

Routine prepareSampler(const gpipe_routine &routine, Exchange &exchange, size_t workspaceLimit) {
  auto [rows, words] = routine.sampler;
  size_t partBytes = alignedPart(sizeof(float) * words);
  auto parts = static_cast<int>(std::min<size_t>(std::min<gpipe_int>(omp_get_max_threads(), rows),
                                                 std::max<size_t>(workspaceLimit / partBytes, 1)));
  return {[=, &exchange](void *const *buffers, std::byte *workspace) {
            const float *logits = Buffer{buffers[0]};
            const Draw *draws = Buffer{buffers[1]};
            int64_t *tokens = Buffer{buffers[2]};
            auto runPart = [&](int part) {
              for (gpipe_int row = part; row < rows; row += parts)
                tokens[row] = sampleRow({logits + row * words, static_cast<size_t>(words)},
                                        draws[row], Buffer{workspace + part * partBytes});
            };
            runParts(parts, exchange, std::cref(runPart));
          },
          parts * partBytes};
}

} // namespace gpipe::runtime::cpu
