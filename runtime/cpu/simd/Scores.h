// What happens to a block of attention's scores between their GEMM and their softmax.
//
// Each lane holds one query. So the softmax needs no sum across lanes, and the depth need not fill
// a vector. The matrices here that are "in lanes" have rows of `kQueries`.

#pragma once

#include "cpu/simd/Simd.h"
#include "cpu/simd/Tiles.h"
#include "gpipe/contract/CpuBlocking.h"
#include "gpipe/contract/Scores.h"

namespace gpipe::runtime::cpu {
namespace {

/// A block of one head's queries. Queries and keys go by their positions in the sample.
class QueryBlock {
public:
  QueryBlock(const AttentionCall &call, gpipe_int sample, gpipe_int head, Block queries)
      : head(head), first(queries.first), count(queries.count), vectors(vectorsFor(count)),
        call(call), a(call.shape), sample(sample) {
    if (a.segmented) {
      ownSegments = call.segments + sample * (a.queries + a.keys) + first;
      keySegments = ownSegments - first + a.queries;
      lowest = highest = ownSegments[0];
      for (gpipe_int query = 1; query < count; ++query) {
        lowest = least(lowest, ownSegments[query]);
        highest = greatest(highest, ownSegments[query]);
      }
    }
    for (gpipe_int query = 0; drops() && query < vectors * kLanes; ++query) {
      RandomRow row = randomRowOf(a, call.dropoutKeys, sample, head, first + query);
      counters[query / kLanes][query % kLanes] = row.counter;
      secondKeys[query / kLanes][query % kLanes] = row.secondKey;
      firstKey = row.firstKey;
    }
  }

  /// The part of `keys` outside which all are hidden from all the block's queries.
  Block visibleOf(Block keys) const {
    gpipe_int start = greatest(keys.first, first - a.behind);
    gpipe_int end = least(keys.first + keys.count, first + count + a.ahead);
    auto isHidden = [&](gpipe_int key) {
      return (a.masked && maskRow(true)[key] <= kHiding) ||
             (a.segmented && (keySegments[key] < lowest || keySegments[key] > highest));
    };
    while (start < end && isHidden(start))
      ++start;
    while (start < end && isHidden(end - 1))
      --end;
    if (a.biased && !hasRelativeBias(a) && !a.masked && !a.segmented && !isBanded(a) && start < end)
      end = endOfBias(start, end);
    return {start, greatest(end - start, 0)};
  }

  bool drops() const { return a.dropout.matrices > 0; }
  /// Whether the gradient of a score differs from that of its product.
  bool hasSlopes() const { return a.cap != 0 || (a.fills & ~GPIPE_FILLS_BIAS) != 0; }

  /// Turns `gemm`, which multiplies `keys` with the queries, into scores. If it `hasSlopes`, it
  /// writes those too.
  void computeScores(Gemm gemm, Block keys, float *slopes) const {
    float *scores = gemm.c;
    if (a.biased) {
      float *biases = hasSlopes() ? slopes : scores;
      if (count < vectors * kLanes)
        __builtin_memset(biases, 0, sizeof(float) * keys.count * kQueries);
      transpose(biasRow(0) + keys.first, a.bias.position_stride, count, keys.count, biases,
                kQueries);
    }
    gemm.adds = a.biased && !hasSlopes();
    multiply(gemm, keys.count, vectors);
    for (gpipe_int key = 0; key < keys.count; ++key) {
      if (hasSlopes())
        capAndBias(scores + key * kQueries, slopes + key * kQueries);
      applyMask(keys.first + key, scores + key * kQueries, slopes + key * kQueries);
    }
  }

  /// What dropout multiplies the weights of a key by.
  Floats dropoutFactors(gpipe_int vector, gpipe_int key) const {
    Words words =
        randomWord(counters[vector] + static_cast<unsigned>(key), firstKey, secondKeys[vector]);
    return isKept(a, reinterpret_cast<Integers>(words)) ? splat(a.dropout.scale) : Floats{};
  }

  const gpipe_int head, first, count, vectors;

private:
  const float *biasRow(gpipe_int query) const {
    return call.bias + sample * a.bias.sample_stride + head * a.bias.head_stride +
           (first + query) * a.bias.position_stride;
  }
  const float *maskRow(bool isInside) const {
    return call.mask + sample * a.mask.sample_stride + head * a.mask.head_stride +
           (isInside ? 0 : a.mask.position_stride);
  }

  /// For a mask that came as data, which the compiler could not take apart.
  gpipe_int endOfBias(gpipe_int start, gpipe_int all) const {
    gpipe_int latest = start;
    for (gpipe_int query = a.bias.position_stride == 0 ? 0 : count - 1; query >= 0; --query) {
      const float *bias = biasRow(query);
      gpipe_int end = all;
      while (end > start + kLanes && isAll(load(bias + end - kLanes) <= kHiding))
        end -= kLanes;
      while (end > start + 1 && bias[end - 1] <= kHiding)
        --end;
      // A blind query weighs the hidden keys against each other.
      if (end == all || !(bias[end - 1] > kBlind))
        return all;
      latest = greatest(latest, end);
    }
    return latest;
  }

  /// `slopes` holds the bias before.
  void capAndBias(float *scores, float *slopes) const {
    bool fills = !a.masked && (a.fills & GPIPE_FILLS_INSIDE) != 0;
    for (gpipe_int lane = 0; lane < vectors * kLanes; lane += kLanes) {
      Floats score = load(scores + lane), slope = splat(1),
             bias = a.biased ? load(slopes + lane) : Floats{};
      if (a.cap != 0) {
        Floats tangent = hyperbolicTangent(score);
        score = a.cap * tangent;
        slope = a.cap * (1 - tangent * tangent);
      }
      Integers isReplaced = fills ? bias <= kHiding : Integers{};
      store(scores + lane, isReplaced ? bias : score + bias);
      store(slopes + lane, isReplaced ? Floats{} : slope);
    }
  }

  void applyMask(gpipe_int key, float *scores, float *slopes) const {
    // The lanes from which on, and up to which, the key is within the band.
    gpipe_int start = key - a.ahead - first, last = key + a.behind - first;
    bool sharesSegment = !a.segmented || (lowest == keySegments[key] && highest == lowest);
    float inside = a.masked ? maskRow(true)[key] : 0;
    if (start <= 0 && last >= count - 1 && sharesSegment && inside == 0)
      return;
    float outside = a.masked ? maskRow(false)[key] : -kInfinity;
    int fillsInside = -int{(a.fills & GPIPE_FILLS_INSIDE) != 0 && inside <= kHiding};
    int fillsOutside = -int{(a.fills & GPIPE_FILLS_OUTSIDE) != 0 || outside == -kInfinity};
    for (gpipe_int lane = 0; lane < vectors * kLanes; lane += kLanes) {
      Integers isInside = laneNumbers() >= static_cast<int>(start - lane) &&
                          laneNumbers() <= static_cast<int>(last - lane);
      for (gpipe_int query = lane; !sharesSegment && query < least(lane + kLanes, count); ++query)
        isInside[query - lane] &= -int{ownSegments[query] == keySegments[key]};
      Floats entry = isInside ? splat(inside) : splat(outside);
      Integers isReplaced = (isInside & fillsInside) | (~isInside & fillsOutside);
      if ((a.fills & GPIPE_FILLS_AHEAD) != 0)
        entry = laneNumbers() < static_cast<int>(start - lane) ? splat(-kInfinity) : entry;
      store(scores + lane, isReplaced ? entry : load(scores + lane) + entry);
      if (hasSlopes())
        store(slopes + lane, isReplaced ? Floats{} : load(slopes + lane));
    }
  }

  const AttentionCall &call;
  const gpipe_attention &a;
  gpipe_int sample;
  const int64_t *ownSegments = nullptr, *keySegments = nullptr;
  gpipe_int lowest = 0, highest = 0;
  Words counters[kQueries / kLanes], secondKeys[kQueries / kLanes];
  unsigned firstKey = 0;
};

} // namespace
} // namespace gpipe::runtime::cpu
