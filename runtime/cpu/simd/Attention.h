// Attention in blocks that stay in the cache. The scores never reach memory, and the gradient
// computes them again.

#pragma once

#include "cpu/simd/Rows.h"
#include "cpu/simd/Scores.h"

namespace gpipe::runtime::cpu {
namespace {

/// One sample's queries or keys, in tensors that are packed or not.
class SampleRows {
public:
  SampleRows(const AttentionCall &call, const gpipe_span *spans, gpipe_int length, gpipe_int sample)
      : positions(spans ? Block{spans[sample].first, spans[sample].count} : Block{0, length}),
        type(call.type), spans(spans), length(length), sample(sample) {}

  Rows from(gpipe_int position, void *tensor, const gpipe_heads &layout, gpipe_int head,
            gpipe_int width) const {
    gpipe_int start =
        spans ? (spans[sample].row + position - positions.first) * layout.position_stride
              : sample * layout.sample_stride + position * layout.position_stride;
    return {tensor, type, start + head * layout.head_stride, layout.position_stride, width};
  }
  /// Of a contiguous tensor.
  Rows from(gpipe_int position, void *tensor, gpipe_int heads, gpipe_int head,
            gpipe_int width) const {
    return from(position, tensor, {0, length * heads * width, heads * width, width}, head, width);
  }

  /// Zeroes a result's rows up to the next sample's.
  void clearGaps(void *tensor, gpipe_int heads, gpipe_int head, gpipe_int width) const {
    if (!spans)
      return;
    auto [row, first, count] = spans[sample];
    if (sample == 0)
      from(first - row, tensor, heads, head, width).clear(row);
    from(first + count, tensor, heads, head, width).clear(spans[sample + 1].row - row - count);
  }

  const Block positions;

private:
  gpipe_type type;
  const gpipe_span *spans;
  gpipe_int length, sample;
};

/// What both passes do for one head of keys.
class AttentionHead {
protected:
  AttentionHead(const AttentionCall &call, gpipe_int sample, gpipe_int keyHead, float *scratch)
      : call(call), a(call.shape), sample(sample), keyHead(keyHead), unused(scratch) {}

  float *take(gpipe_int floats) { return (unused += floats) - floats; }

  /// Of a tensor like the output.
  Rows denseRows(const QueryBlock &block, void *tensor, gpipe_int width) const {
    return byQuery.from(block.first, tensor, a.heads, block.head, width);
  }
  float *statistic(const QueryBlock &block, gpipe_int which) const {
    return call.statistics + ((which * a.samples + sample) * a.heads + block.head) * a.queries +
           block.first;
  }

  /// Rows that lie far apart would share a few cache sets.
  void copyKeys() {
    byKey.from(allKeys.first, call.k, a.k, keyHead, a.depth).read(allKeys.count, keys, keyRow);
    byKey.from(allKeys.first, call.v, a.v, keyHead, a.value_depth)
        .read(allKeys.count, values, valueRow);
  }
  /// Where a block of keys starts in such a copy.
  float *at(float *copy, Block own, gpipe_int row) const {
    return copy + (own.first - allKeys.first) * row;
  }

  template <typename Visit>
  void forQueries(gpipe_int head, Visit visit) {
    Block all = byQuery.positions;
    forBlocks(all.first, all.first + all.count, kQueries, [&](Block own) {
      QueryBlock block(call, sample, head, own);
      readInLanes(block, byQuery.from(own.first, call.q, a.q, head, a.depth), queries, queryLanes,
                  a.scale);
      visit(block);
    });
  }

  /// Keeps a copy by rows too. Queries past the end are zero.
  static void readInLanes(const QueryBlock &block, const Rows &rows, float *copy, float *lanes,
                          float scale = 1) {
    gpipe_int row = vectorsFor(rows.width) * kLanes, padded = block.vectors * kLanes;
    rows.read(block.count, copy, row, scale);
    __builtin_memset(copy + block.count * row, 0, sizeof(float) * (padded - block.count) * row);
    transpose(copy, row, padded, rows.width, lanes, kQueries);
  }
  static void writeFromLanes(const QueryBlock &block, const float *lanes, float *copy,
                             const Rows &rows, float scale = 1) {
    gpipe_int row = vectorsFor(rows.width) * kLanes;
    transpose(lanes, kQueries, rows.width, block.vectors * kLanes, copy, row);
    rows.write(block.count, copy, row, scale);
  }

  void computeScores(const QueryBlock &block, Block own) {
    block.computeScores(
        {a.depth, at(keys, own, keyRow), keyRow, 1, queryLanes, kQueries, scores, kQueries, false},
        own, slopes);
  }

  /// Whether one of the block's queries weighs hidden keys, by their `maxima`.
  bool hasBlindQuery(const QueryBlock &block) const {
    for (gpipe_int query = 0; a.leaks && query < block.count; ++query)
      if (maxima[query / kLanes][query % kLanes] <= kBlind)
        return true;
    return false;
  }

  const AttentionCall &call;
  const gpipe_attention &a;
  gpipe_int sample, keyHead;
  SampleRows byQuery{call, call.querySpans, a.queries, sample},
      byKey{call, call.keySpans, a.keys, sample};
  Block allKeys = byKey.positions;
  float *unused;
  gpipe_int keyRow = vectorsFor(a.depth) * kLanes, valueRow = vectorsFor(a.value_depth) * kLanes;
  float *queries = take(kQueries * keyRow), *queryLanes = take(kQueries * keyRow);
  float *outputs = take(kQueries * valueRow), *outputLanes = take(kQueries * valueRow);
  float *scores = take(kKeys * kQueries), *slopes = take(kKeys * kQueries);
  float *keys = take(allKeys.count * keyRow), *values = take(allKeys.count * valueRow);
  Floats maxima[kQueries / kLanes];
};

class Forward : AttentionHead {
public:
  Forward(const AttentionCall &call, gpipe_int sample, gpipe_int head, float *scratch)
      : AttentionHead(call, sample, head / (call.shape.heads / call.shape.key_heads), scratch) {}

  void run(gpipe_int head) {
    copyKeys();
    byQuery.clearGaps(call.output, a.heads, head, a.value_depth);
    forQueries(head, [&](const QueryBlock &block) {
      Block visible = block.visibleOf(allKeys);
      sumValues(block, visible);
      if (visible.count < allKeys.count && hasBlindQuery(block))
        sumValues(block, allKeys);
      finish(block);
    });
  }

private:
  void sumValues(const QueryBlock &block, Block range) {
    for (gpipe_int vector = 0; vector < block.vectors; ++vector) {
      maxima[vector] = splat(-kInfinity);
      totals[vector] = Floats{};
    }
    if (range.count == 0)
      __builtin_memset(outputLanes, 0, sizeof(float) * a.value_depth * kQueries);
    forBlocks(range.first, range.first + range.count, kKeys, [&](Block own) {
      bool isLater = own.first > range.first;
      computeScores(block, own);
      for (gpipe_int vector = 0; vector < block.vectors; ++vector)
        weigh(block, vector, own, isLater);
      multiply({own.count, at(values, own, valueRow), 1, valueRow, scores, kQueries, outputLanes,
                kQueries, isLater},
               a.value_depth, block.vectors);
    });
  }

  void finish(const QueryBlock &block) {
    // Nothing reads the results of a sample that has been left no keys.
    bool isSafe = a.safe || allKeys.count == 0;
    for (gpipe_int vector = 0; vector < block.vectors; ++vector) {
      maxima[vector] = finite(maxima[vector]);
      Floats total = totals[vector];
      totals[vector] = isSafe ? (total == 0 ? total : 1 / total) : 1 / total;
      scaleOutputs(vector, totals[vector]);
    }
    writeFromLanes(block, outputLanes, outputs, denseRows(block, call.output, a.value_depth));
    __builtin_memcpy(statistic(block, 0), maxima, sizeof(float) * block.count);
    __builtin_memcpy(statistic(block, 1), totals, sizeof(float) * block.count);
  }

  /// Turns scores into weights. Where the maximum has risen, the sums so far shrink to match.
  void weigh(const QueryBlock &block, gpipe_int vector, Block own, bool hasAccumulators) {
    float *column = scores + vector * kLanes;
    Floats maximum = maxima[vector];
    for (gpipe_int key = 0; key < own.count; ++key) {
      Floats score = load(column + key * kQueries);
      maximum = score > maximum ? score : maximum;
    }
    Floats shift = finite(maximum), shrink = exponential(maxima[vector] - shift), total{};
    for (gpipe_int key = 0; key < own.count; ++key) {
      Floats weight = exponential(load(column + key * kQueries) - shift);
      store(column + key * kQueries, weight);
      total += weight;
    }
    for (gpipe_int key = 0; block.drops() && key < own.count; ++key)
      store(column + key * kQueries,
            load(column + key * kQueries) * block.dropoutFactors(vector, own.first + key));
    maxima[vector] = maximum;
    totals[vector] = totals[vector] * shrink + total;
    if (hasAccumulators)
      scaleOutputs(vector, shrink);
  }

  /// A query that sees nothing so far would subtract infinity from itself.
  static Floats finite(Floats maximum) { return maximum == -kInfinity ? Floats{} : maximum; }

  void scaleOutputs(gpipe_int vector, Floats factor) {
    float *column = outputLanes + vector * kLanes;
    for (gpipe_int row = 0; row < a.value_depth; ++row, column += kQueries)
      store(column, load(column) * factor);
  }

  Floats totals[kQueries / kLanes];
};

class Backward : AttentionHead {
public:
  Backward(const AttentionCall &call, gpipe_int sample, gpipe_int keyHead, float *scratch)
      : AttentionHead(call, sample, keyHead, scratch) {}

  void run() {
    copyKeys();
    __builtin_memset(keyGrads, 0, sizeof(float) * allKeys.count * keyRow);
    __builtin_memset(valueGrads, 0, sizeof(float) * allKeys.count * valueRow);
    gpipe_int sharers = a.heads / a.key_heads;
    for (gpipe_int head = keyHead * sharers; head < (keyHead + 1) * sharers; ++head) {
      byQuery.clearGaps(call.qGrad, a.heads, head, a.depth);
      for (gpipe_int row = 0; a.trains_bias && row < biasRowsOf(a); ++row)
        __builtin_memset(biasGradRow(head, row), 0, sizeof(float) * biasWidthOf(a));
      forQueries(head, [&](const QueryBlock &block) { addGradients(block); });
    }
    writeKeyGradient(keyGrads, keyRow, call.kGrad, a.depth);
    writeKeyGradient(valueGrads, valueRow, call.vGrad, a.value_depth);
  }

private:
  float *biasGradRow(gpipe_int head, gpipe_int row) const {
    return call.biasGrad + ((sample * biasRowsOf(a) + row) * a.heads + head) * biasWidthOf(a);
  }

  void readBlock(const QueryBlock &block) {
    readInLanes(block, denseRows(block, call.output, a.value_depth), outputs, outputLanes);
    readInLanes(block, denseRows(block, call.outputGrad, a.value_depth), outputGrads,
                outputGradLanes);
    for (gpipe_int vector = 0; vector < block.vectors; ++vector) {
      Floats mean{};
      for (gpipe_int index = vector * kLanes; index < a.value_depth * kQueries; index += kQueries)
        mean += load(outputLanes + index) * load(outputGradLanes + index);
      means[vector] = mean;
      maxima[vector] = inverseTotals[vector] = Floats{};
    }
    __builtin_memcpy(maxima, statistic(block, 0), sizeof(float) * block.count);
    __builtin_memcpy(inverseTotals, statistic(block, 1), sizeof(float) * block.count);
  }

  void addGradients(const QueryBlock &block) {
    readBlock(block);
    Block range = hasBlindQuery(block) ? allKeys : block.visibleOf(allKeys);
    if (range.count == 0)
      __builtin_memset(queryGradLanes, 0, sizeof(float) * a.depth * kQueries);
    forBlocks(range.first, range.first + range.count, kKeys, [&](Block own) {
      computeScores(block, own);
      multiply({a.value_depth, at(values, own, valueRow), valueRow, 1, outputGradLanes, kQueries,
                scoreGrads, kQueries, false},
               own.count, block.vectors);
      block.drops() ? weigh<true>(block, own) : weigh<false>(block, own);
      if (a.trains_bias)
        addBiasGradient(block, own);
      for (gpipe_int key = 0; block.hasSlopes() && key < own.count; ++key)
        for (gpipe_int index = key * kQueries; index < key * kQueries + block.count;
             index += kLanes)
          store(scoreGrads + index, load(scoreGrads + index) * load(slopes + index));
      multiply({block.count, scores, kQueries, 1, outputGrads, valueRow,
                at(valueGrads, own, valueRow), valueRow, true},
               own.count, valueRow / kLanes);
      multiply({block.count, scoreGrads, kQueries, 1, queries, keyRow, at(keyGrads, own, keyRow),
                keyRow, true},
               own.count, keyRow / kLanes);
      multiply({own.count, at(keys, own, keyRow), 1, keyRow, scoreGrads, kQueries, queryGradLanes,
                kQueries, own.first > range.first},
               a.depth, block.vectors);
    });
    writeFromLanes(block, queryGradLanes, queries, denseRows(block, call.qGrad, a.depth), a.scale);
  }

  /// Turns the scores into weights, and the weights' gradients into those of the scores.
  template <bool Drops>
  void weigh(const QueryBlock &block, Block own) {
    for (gpipe_int vector = 0; vector < block.vectors; ++vector) {
      Floats maximum = maxima[vector], inverse = inverseTotals[vector], mean = means[vector];
      for (gpipe_int key = 0, index = vector * kLanes; key < own.count; ++key, index += kQueries) {
        Floats weight = exponential(load(scores + index) - maximum) * inverse;
        Floats factor = Drops ? block.dropoutFactors(vector, own.first + key) : splat(1);
        store(scores + index, weight * factor);
        store(scoreGrads + index, weight * (load(scoreGrads + index) * factor - mean));
      }
    }
  }

  void addBiasGradient(const QueryBlock &block, Block own) {
    for (gpipe_int query = 0; query < block.count; ++query) {
      // Only a blind query has weights where the mask has replaced the bias.
      if ((a.fills & GPIPE_FILLS_BIAS) != 0 && maxima[query / kLanes][query % kLanes] <= kBlind)
        continue;
      gpipe_int position = block.first + query;
      float *row =
          own.first + (hasRelativeBias(a) ? biasGradRow(block.head, 0) + a.queries - 1 - position
                                          : biasGradRow(block.head, position));
      for (gpipe_int key = 0; key < own.count; ++key)
        row[key] += scoreGrads[key * kQueries + query];
    }
  }

  void writeKeyGradient(const float *sums, gpipe_int row, void *tensor, gpipe_int width) const {
    byKey.from(allKeys.first, tensor, a.key_heads, keyHead, width).write(allKeys.count, sums, row);
    byKey.clearGaps(tensor, a.key_heads, keyHead, width);
  }

  float *keyGrads = take(allKeys.count * keyRow), *valueGrads = take(allKeys.count * valueRow);
  float *outputGrads = take(kQueries * valueRow), *outputGradLanes = take(kQueries * valueRow);
  float *queryGradLanes = take(kQueries * keyRow), *scoreGrads = take(kKeys * kQueries);
  /// `means` are those of the weights' gradients, under the weights.
  Floats inverseTotals[kQueries / kLanes], means[kQueries / kLanes];
};

void attend(const AttentionCall &call, gpipe_int sample, gpipe_int head, float *scratch) {
  Forward(call, sample, head, scratch).run(head);
}

void attendBack(const AttentionCall &call, gpipe_int sample, gpipe_int keyHead, float *scratch) {
  Backward(call, sample, keyHead, scratch).run();
}

} // namespace
} // namespace gpipe::runtime::cpu
