// Attention in blocks that stay in the cache. The scores never reach memory, and the gradient
// computes them again.
//
// Each lane holds one query. So the softmax needs no sum across lanes, and the depth need not fill
// a vector. The matrices here that are "in lanes" have rows of `kQueries`.

#pragma once

#include "cpu/simd/Rows.h"
#include "cpu/simd/Simd.h"
#include "cpu/simd/Tiles.h"
#include "gpipe/contract/CpuBlocking.h"

namespace gpipe::runtime::cpu {
namespace {

/// What both passes do for one head of keys.
class AttentionHead {
protected:
  AttentionHead(const AttentionCall &call, gpipe_int sample, gpipe_int keyHead, float *scratch)
      : call(call), a(call.shape), sample(sample), keyHead(keyHead), unused(scratch) {}

  float *take(gpipe_int floats) { return (unused += floats) - floats; }

  gpipe_int rowOf(const gpipe_heads &layout, gpipe_int position, gpipe_int head) const {
    return layout.offset + sample * layout.sample_stride + position * layout.position_stride +
           head * layout.head_stride;
  }
  Rows rowsOf(const void *tensor, const gpipe_heads &layout, gpipe_int position, gpipe_int head,
              gpipe_int width) const {
    return {const_cast<void *>(tensor), call.type, rowOf(layout, position, head),
            layout.position_stride, width};
  }
  /// Of a tensor like the output, for the block's queries.
  Rows denseRows(const void *tensor, gpipe_int width) const {
    return rowsOf(tensor, {0, a.queries * a.heads * width, a.heads * width, width}, first, head,
                  width);
  }
  float *statistic(gpipe_int which) const {
    return call.statistics + ((which * a.samples + sample) * a.heads + head) * a.queries + first;
  }

  /// Rows that lie far apart would share a few cache sets.
  void copyKeys() {
    rowsOf(call.k, a.k, 0, keyHead, a.depth).read(a.keys, keys, keyRow);
    rowsOf(call.v, a.v, 0, keyHead, a.value_depth).read(a.keys, values, valueRow);
  }

  void startBlock(gpipe_int queryHead, gpipe_int firstQuery) {
    head = queryHead;
    first = firstQuery;
    count = least(kQueries, a.queries - first);
    vectors = vectorsFor(count);
    visible = a.causal ? least(first + count, a.keys) : a.keys;
    if (a.biased && !a.causal)
      visible = lastUnmasked() + 1;
    readInLanes(rowsOf(call.q, a.q, first, head, a.depth), queries, queryLanes, a.scale);
  }

  /// The keys after it have a weight of exactly zero for all the block's queries, as under padding
  /// or a causal mask that the compiler could not see.
  gpipe_int lastUnmasked() const {
    constexpr float kMasked = -1e9F, kPlain = -1e8F;
    gpipe_int latest = 0;
    for (gpipe_int query = a.bias.position_stride == 0 ? 0 : count - 1; query >= 0; --query) {
      const float *bias = call.bias + rowOf(a.bias, first + query, head);
      gpipe_int end = a.keys;
      while (end > kLanes && isAll(load(bias + end - kLanes) <= kMasked))
        end -= kLanes;
      while (end > 1 && bias[end - 1] <= kMasked)
        --end;
      // A query that sees nothing weighs the masked keys against each other.
      if (end == a.keys || !(bias[end - 1] > kPlain))
        return a.keys - 1;
      latest = end - 1 > latest ? end - 1 : latest;
    }
    return latest;
  }

  /// Keeps a copy by rows too. Queries past the end are zero.
  void readInLanes(const Rows &rows, float *copy, float *lanes, float scale = 1) const {
    gpipe_int row = vectorsFor(rows.width) * kLanes;
    rows.read(count, copy, row, scale);
    __builtin_memset(copy + count * row, 0, sizeof(float) * (vectors * kLanes - count) * row);
    transpose(copy, row, vectors * kLanes, rows.width, lanes, kQueries);
  }
  void writeFromLanes(const float *lanes, float *copy, const Rows &rows, float scale = 1) const {
    gpipe_int row = vectorsFor(rows.width) * kLanes;
    transpose(lanes, kQueries, rows.width, vectors * kLanes, copy, row);
    rows.write(count, copy, row, scale);
  }

  /// Of the block's queries and `length` keys.
  void computeScores(gpipe_int firstKey, gpipe_int length) {
    if (a.biased) {
      if (count < vectors * kLanes)
        __builtin_memset(scores, 0, sizeof(float) * length * kQueries);
      transpose(call.bias + rowOf(a.bias, first, head) + firstKey, a.bias.position_stride, count,
                length, scores, kQueries);
    }
    multiply({a.depth, keys + firstKey * keyRow, keyRow, 1, queryLanes, kQueries, scores, kQueries,
              a.biased != 0},
             length, vectors);
    for (gpipe_int key = length - 1; a.causal && key >= 0 && firstKey + key > first; --key)
      for (gpipe_int lane = 0; lane < vectors * kLanes; lane += kLanes) {
        float *at = scores + key * kQueries + lane;
        auto hidden = static_cast<int>(firstKey + key - first - lane);
        store(at, laneNumbers() < hidden ? splat(-kInfinity) : load(at));
      }
  }

  const AttentionCall &call;
  const gpipe_attention &a;
  gpipe_int sample, keyHead;
  float *unused;
  gpipe_int keyRow = vectorsFor(a.depth) * kLanes, valueRow = vectorsFor(a.value_depth) * kLanes;
  float *keys = take(a.keys * keyRow), *values = take(a.keys * valueRow);
  float *queries = take(kQueries * keyRow), *queryLanes = take(kQueries * keyRow);
  float *outputs = take(kQueries * valueRow), *outputLanes = take(kQueries * valueRow);
  float *scores = take(kKeys * kQueries);
  /// The block: its queries, and how many keys they can see.
  gpipe_int head = 0, first = 0, count = 0, vectors = 0, visible = 0;
};

class Forward : AttentionHead {
public:
  Forward(const AttentionCall &call, gpipe_int sample, gpipe_int head, float *scratch)
      : AttentionHead(call, sample, head / (call.shape.heads / call.shape.key_heads), scratch) {}

  void run(gpipe_int queryHead) {
    copyKeys();
    for (gpipe_int query = 0; query < a.queries; query += kQueries) {
      startBlock(queryHead, query);
      attendBlock();
    }
  }

private:
  void attendBlock() {
    for (gpipe_int vector = 0; vector < vectors; ++vector) {
      maxima[vector] = splat(-kInfinity);
      totals[vector] = Floats{};
    }
    for (gpipe_int key = 0; key < visible; key += kKeys) {
      gpipe_int length = least(kKeys, visible - key);
      computeScores(key, length);
      for (gpipe_int vector = 0; vector < vectors; ++vector)
        weigh(vector, length, key > 0);
      multiply({length, values + key * valueRow, 1, valueRow, scores, kQueries, outputLanes,
                kQueries, key > 0},
               a.value_depth, vectors);
    }
    for (gpipe_int vector = 0; vector < vectors; ++vector) {
      maxima[vector] = finite(maxima[vector]);
      Floats total = totals[vector];
      totals[vector] = a.safe ? (total == 0 ? total : 1 / total) : 1 / total;
      scaleOutputs(vector, totals[vector]);
    }
    writeFromLanes(outputLanes, outputs, denseRows(call.output, a.value_depth));
    __builtin_memcpy(statistic(0), maxima, sizeof(float) * count);
    __builtin_memcpy(statistic(1), totals, sizeof(float) * count);
  }

  /// Turns scores into weights. Where the maximum has risen, the sums so far shrink to match.
  void weigh(gpipe_int vector, gpipe_int length, bool hasAccumulators) {
    float *column = scores + vector * kLanes;
    Floats maximum = maxima[vector];
    for (gpipe_int key = 0; key < length; ++key) {
      Floats score = load(column + key * kQueries);
      maximum = score > maximum ? score : maximum;
    }
    Floats shift = finite(maximum), shrink = exponential(maxima[vector] - shift), total{};
    for (gpipe_int key = 0; key < length; ++key) {
      Floats weight = exponential(load(column + key * kQueries) - shift);
      store(column + key * kQueries, weight);
      total += weight;
    }
    maxima[vector] = maximum;
    totals[vector] = totals[vector] * shrink + total;
    if (hasAccumulators)
      scaleOutputs(vector, shrink);
  }

  /// A query that sees nothing so far would subtract infinity from itself.
  static Floats finite(Floats maximum) { return maximum == -kInfinity ? Floats{} : maximum; }

  void scaleOutputs(gpipe_int vector, Floats factor) {
    float *at = outputLanes + vector * kLanes;
    for (gpipe_int row = 0; row < a.value_depth; ++row, at += kQueries)
      store(at, load(at) * factor);
  }

  Floats maxima[kQueries / kLanes], totals[kQueries / kLanes];
};

class Backward : AttentionHead {
public:
  Backward(const AttentionCall &call, gpipe_int sample, gpipe_int keyHead, float *scratch)
      : AttentionHead(call, sample, keyHead, scratch) {}

  void run() {
    copyKeys();
    __builtin_memset(keyGrads, 0, sizeof(float) * a.keys * keyRow);
    __builtin_memset(valueGrads, 0, sizeof(float) * a.keys * valueRow);
    gpipe_int sharers = a.heads / a.key_heads;
    for (gpipe_int queryHead = keyHead * sharers; queryHead < (keyHead + 1) * sharers; ++queryHead)
      for (gpipe_int query = 0; query < a.queries; query += kQueries) {
        startBlock(queryHead, query);
        readBlock();
        for (gpipe_int key = 0; key < visible; key += kKeys)
          addGradients(key, least(kKeys, visible - key));
        writeFromLanes(queryGradLanes, queries, denseRows(call.qGrad, a.depth), a.scale);
      }
    writeKeyGradient(keyGrads, keyRow, call.kGrad, a.depth);
    writeKeyGradient(valueGrads, valueRow, call.vGrad, a.value_depth);
  }

private:
  void readBlock() {
    readInLanes(denseRows(call.output, a.value_depth), outputs, outputLanes);
    readInLanes(denseRows(call.outputGrad, a.value_depth), outputGrads, outputGradLanes);
    for (gpipe_int vector = 0; vector < vectors; ++vector) {
      Floats mean{};
      for (gpipe_int at = vector * kLanes; at < a.value_depth * kQueries; at += kQueries)
        mean += load(outputLanes + at) * load(outputGradLanes + at);
      means[vector] = mean;
      maxima[vector] = inverseTotals[vector] = Floats{};
    }
    __builtin_memcpy(maxima, statistic(0), sizeof(float) * count);
    __builtin_memcpy(inverseTotals, statistic(1), sizeof(float) * count);
  }

  void addGradients(gpipe_int firstKey, gpipe_int length) {
    computeScores(firstKey, length);
    multiply({a.value_depth, values + firstKey * valueRow, valueRow, 1, outputGradLanes, kQueries,
              scoreGrads, kQueries, false},
             length, vectors);
    for (gpipe_int vector = 0; vector < vectors; ++vector) {
      Floats maximum = maxima[vector], inverse = inverseTotals[vector], mean = means[vector];
      for (gpipe_int at = vector * kLanes; at < length * kQueries; at += kQueries) {
        Floats weight = exponential(load(scores + at) - maximum) * inverse;
        store(scores + at, weight);
        store(scoreGrads + at, weight * (load(scoreGrads + at) - mean));
      }
    }
    multiply({count, scores, kQueries, 1, outputGrads, valueRow, valueGrads + firstKey * valueRow,
              valueRow, true},
             length, valueRow / kLanes);
    multiply({count, scoreGrads, kQueries, 1, queries, keyRow, keyGrads + firstKey * keyRow, keyRow,
              true},
             length, keyRow / kLanes);
    multiply({length, keys + firstKey * keyRow, 1, keyRow, scoreGrads, kQueries, queryGradLanes,
              kQueries, firstKey > 0},
             a.depth, vectors);
  }

  void writeKeyGradient(const float *sums, gpipe_int row, void *tensor, gpipe_int width) const {
    rowsOf(tensor, {0, a.keys * a.key_heads * width, a.key_heads * width, width}, 0, keyHead, width)
        .write(a.keys, sums, row);
  }

  float *keyGrads = take(a.keys * keyRow), *valueGrads = take(a.keys * valueRow);
  float *outputGrads = take(kQueries * valueRow), *outputGradLanes = take(kQueries * valueRow);
  float *queryGradLanes = take(kQueries * keyRow), *scoreGrads = take(kKeys * kQueries);
  /// `means` are those of the weights' gradients, under the weights.
  Floats maxima[kQueries / kLanes], inverseTotals[kQueries / kLanes], means[kQueries / kLanes];
};

void attend(const AttentionCall &call, gpipe_int sample, gpipe_int head, float *scratch) {
  Forward(call, sample, head, scratch).run(head);
}

void attendBack(const AttentionCall &call, gpipe_int sample, gpipe_int keyHead, float *scratch) {
  Backward(call, sample, keyHead, scratch).run();
}

} // namespace
} // namespace gpipe::runtime::cpu
