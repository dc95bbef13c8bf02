#include "AttentionCases.h"

#include "formats/Error.h"
#include "formats/Half.h"
#include "gpipe/contract/Scores.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cstring>
#include <numeric>

namespace gpipe::attention_cases {
namespace {

template <typename T>
Bytes bytesOf(const std::vector<T> &values) {
  auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

Bytes encode(gpipe_type type, const Values &values) {
  std::vector<float> floats(values.begin(), values.end());
  std::vector<uint16_t> halves(floats.size());
  std::ranges::transform(floats, halves.begin(), [&](float x) {
    return type == GPIPE_BF16 ? toBfloat16(x) : toFloat16(x);
  });
  return type == GPIPE_F32 ? bytesOf(floats) : bytesOf(halves);
}

Values decode(gpipe_type type, const Bytes &bytes) {
  Values values(bytes.size() / (type == GPIPE_F32 ? 4 : 2));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = type == GPIPE_F32 ? reinterpret_cast<const float *>(bytes.data())[i]
                                  : (type == GPIPE_BF16 ? fromBfloat16 : fromFloat16)(
                                        reinterpret_cast<const uint16_t *>(bytes.data())[i]);
  return values;
}

gpipe_heads layOut(Layout layout, gpipe_int positions, gpipe_int heads, gpipe_int depth) {
  gpipe_int row = heads * depth;
  switch (layout) {
  case Layout::ByPosition:
    return {0, positions * row, row, depth};
  case Layout::ByHead:
    return {0, positions * row, depth, positions * depth};
  case Layout::Packed:
    return {row, positions * 3 * row, 3 * row, depth};
  default:
    return {3, positions * (row + 1) + 2, row + 1, depth};
  }
}

gpipe_int rowAt(const gpipe_heads &layout, gpipe_int sample, gpipe_int position, gpipe_int head) {
  return layout.offset + sample * layout.sample_stride + position * layout.position_stride +
         head * layout.head_stride;
}

double dot(const double *x, const double *y, gpipe_int count) {
  return std::inner_product(x, x + count, y, 0.0);
}

void addScaled(double *sum, double factor, const double *row, gpipe_int count) {
  for (gpipe_int i = 0; i < count; ++i)
    sum[i] += factor * row[i];
}

/// One sample's queries or keys.
struct Side {
  Side(const std::vector<gpipe_span> &spans, gpipe_int length, gpipe_int number)
      : span(spans.empty() ? gpipe_span{0, 0, static_cast<int>(length)} : spans[number]),
        sample(spans.empty() ? number : 0), length(length) {}
  gpipe_int at(const gpipe_heads &layout, gpipe_int position, gpipe_int head) const {
    return rowAt(layout, sample, span.row + position - span.first, head);
  }
  gpipe_int inResult(gpipe_int position, gpipe_int head, gpipe_int heads, gpipe_int depth) const {
    return at(layOut(Layout::ByPosition, length, heads, depth), position, head);
  }

  gpipe_span span;
  gpipe_int sample, length;
};

struct Score {
  double value, slope;
  bool isHidden;
};

Score scoreOf(const Problem &p, double product, gpipe_int sample, gpipe_int head, gpipe_int query,
              gpipe_int key) {
  const gpipe_attention &a = p.a;
  Score score{a.scale * product, a.scale, false};
  if (double tangent = std::tanh(score.value); a.cap != 0)
    score = {a.cap * tangent, a.scale * a.cap * (1 - tangent * tangent), false};
  gpipe_int segments = sample * (a.queries + a.keys);
  bool isInside =
      key <= query + a.ahead && key >= query - a.behind &&
      (!a.segmented || p.segments[segments + query] == p.segments[segments + a.queries + key]);
  double entry =
      a.masked ? p.mask[rowAt(a.mask, sample, !isInside, head) + key] : (isInside ? 0 : -INFINITY);
  entry = (a.fills & GPIPE_FILLS_AHEAD) != 0 && key > query + a.ahead ? -INFINITY : entry;
  score.isHidden = entry <= kHiding;
  if (score.isHidden && (a.fills & (isInside ? GPIPE_FILLS_INSIDE : GPIPE_FILLS_OUTSIDE)) != 0)
    return {entry, 0, true};
  score.value += entry + (a.biased ? p.bias[rowAt(a.bias, sample, query, head) + key] : 0);
  return score;
}

void addPlainRow(Results &results, const Problem &p, gpipe_int sample, gpipe_int head,
                 gpipe_int query, bool silencesMaskedRows) {
  const gpipe_attention &a = p.a;
  auto &[output, qGrad, kGrad, vGrad, biasGrad] = results;
  Side queries(p.querySpans, a.queries, sample), keys(p.keySpans, a.keys, sample);
  gpipe_int keyHead = head / (a.heads / a.key_heads), first = keys.span.first,
            count = keys.span.count;
  gpipe_int row = queries.inResult(query, head, a.heads, a.value_depth);
  const double *q = &p.q[queries.at(a.q, query, head)], *dy = &p.outputGrad[row];
  auto k = [&](gpipe_int index) { return &p.k[keys.at(a.k, first + index, keyHead)]; };
  auto v = [&](gpipe_int index) { return &p.v[keys.at(a.v, first + index, keyHead)]; };

  std::vector<Score> scores;
  Values weights(count), weightGrads(count), kept(count, 1);
  double maximum = -INFINITY, total = 0;
  for (gpipe_int i = 0; i < count; ++i) {
    maximum = std::max(
        maximum,
        scores.emplace_back(scoreOf(p, dot(q, k(i), a.depth), sample, head, query, first + i))
            .value);
    if (a.dropout.matrices > 0) {
      RandomRow words = randomRowOf(a, p.dropoutKeys.data(), sample, head, query);
      auto word = static_cast<int>(
          randomWord<uint32_t>(words.counter + first + i, words.firstKey, words.secondKey));
      kept[i] = word >= a.dropout.threshold ? a.dropout.scale : 0;
    }
    weightGrads[i] = kept[i] * dot(dy, v(i), a.value_depth);
  }
  if (a.safe && maximum == -INFINITY)
    return;
  for (gpipe_int i = 0; i < count; ++i)
    total += weights[i] = std::exp(scores[i].value - maximum);
  for (double &weight : weights)
    weight /= total;

  double mean = dot(weights.data(), weightGrads.data(), count);
  for (gpipe_int i = 0; i < count; ++i) {
    double scoreGrad = weights[i] * (weightGrads[i] - mean);
    addScaled(&output[row], kept[i] * weights[i], v(i), a.value_depth);
    if (silencesMaskedRows && maximum < -1e6 && maximum != -INFINITY)
      continue;
    addScaled(&qGrad[queries.inResult(query, head, a.heads, a.depth)], scoreGrad * scores[i].slope,
              k(i), a.depth);
    addScaled(&kGrad[keys.inResult(first + i, keyHead, a.key_heads, a.depth)],
              scoreGrad * scores[i].slope, q, a.depth);
    addScaled(&vGrad[keys.inResult(first + i, keyHead, a.key_heads, a.value_depth)],
              kept[i] * weights[i], dy, a.value_depth);
    gpipe_int entry = hasRelativeBias(a) ? (sample * a.heads + head) * (a.queries + a.keys - 1) +
                                               a.queries - 1 - query
                                         : ((sample * a.queries + query) * a.heads + head) * a.keys;
    if (a.trains_bias && !(scores[i].isHidden && (a.fills & GPIPE_FILLS_BIAS) != 0))
      biasGrad[entry + first + i] += scoreGrad;
  }
}

Results filledResults(const gpipe_attention &a, double fill) {
  gpipe_int rows = (a.query_rows > 0 ? a.query_rows : a.samples * a.queries) * a.heads;
  gpipe_int keyRows = (a.key_rows > 0 ? a.key_rows : a.samples * a.keys) * a.key_heads;
  return {Values(rows * a.value_depth, fill), Values(rows * a.depth, fill),
          Values(keyRows * a.depth, fill), Values(keyRows * a.value_depth, fill),
          Values(a.trains_bias * a.samples * a.heads * biasRowsOf(a) * biasWidthOf(a), fill)};
}

/// Errors count relative to the largest expected value, or to 1, the inputs' scale.
void expectClose(const Values &actual, const Values &expected, gpipe_type type, const char *name) {
  ASSERT_EQ(actual.size(), expected.size()) << name;
  double largest = 1;
  for (double value : expected)
    largest = std::fmax(largest, std::abs(value));
  double tolerance = largest * (type == GPIPE_F32 ? 1e-4 : type == GPIPE_BF16 ? 2.5e-2 : 4e-3);
  for (size_t i = 0; i < actual.size(); ++i)
    if (std::isnan(expected[i]) ? !std::isnan(actual[i])
                                : !(std::abs(actual[i] - expected[i]) <= tolerance))
      FAIL() << name << "[" << i << "] is " << actual[i] << " instead of " << expected[i];
}

} // namespace

std::string describe(const Case &c) {
  return concat("type ", c.type, ", ", c.samples, " samples, heads ", c.heads, "/", c.keyHeads,
                ", scores ", c.queries, "x", c.keys, ", depth ", c.depth, "/", c.valueDepth,
                ", causal ", c.causal, ", safe ", c.safe, ", bias ", c.biased ? c.biasAxes : -1,
                ", mask ", c.mask, c.masksRows ? " in rows" : "", ", layout ",
                static_cast<int>(c.layout), ", trains ", c.trains, ", seed ", c.seed);
}

Case withStructure(Case c, std::mt19937 &random) {
  auto often = [&](int inSix) { return std::cmp_less(random() % 6, inSix); };
  c.seed = random();
  c.causal = often(3);
  c.safe = true;
  c.window = often(2) ? 1 + static_cast<gpipe_int>(random() % 70) : 0;
  c.hiding = often(4) ? (often(3) ? -FLT_MAX : -INFINITY) : 0;
  c.hasHoles = often(2);
  c.segmented = often(2);
  c.drops = often(2);
  c.biased = often(3);
  c.biasAxes = static_cast<int>(random() % 8);
  c.isRelative = c.biased && often(3);
  c.trainsBias = c.biased && often(4);
  c.packsQueries = often(4);
  c.packsKeys = often(4);
  c.fills = c.hiding == -FLT_MAX ? std::array{0, 2, 4, 7, 10}[random() % 5] : 0;
  c.cap = often(2) ? 2 : 0;
  return c;
}

Problem::Problem(const Case &c) : type(c.type), random(c.seed) {
  a = {.samples = c.samples,
       .heads = c.heads,
       .key_heads = c.keyHeads,
       .queries = c.queries,
       .keys = c.keys,
       .depth = c.depth,
       .value_depth = c.valueDepth,
       .behind = c.window > 0 ? c.window : c.queries - 1,
       .ahead = c.causal ? 0 : (c.window > 0 ? c.window : c.keys - 1),
       .safe = c.safe,
       .biased = c.biased,
       .masked = c.hiding != 0,
       .segmented = c.segmented,
       .leaks = c.hiding == -FLT_MAX,
       .fills = c.fills,
       .trains = c.trains,
       .trains_bias = c.trainsBias,
       .scale = 1.5F / std::sqrt(static_cast<float>(c.depth)),
       .cap = c.cap};
  if (c.packsQueries)
    a.query_rows = (querySpans = drawSpans(c.queries)).back().row;
  if (c.packsKeys)
    a.key_rows = (keySpans = drawSpans(c.keys)).back().row;
  auto drawHeads = [&](gpipe_heads &layout, gpipe_int rows, gpipe_int length, gpipe_int heads,
                       gpipe_int depth) {
    layout = layOut(c.layout, rows > 0 ? rows : length, heads, depth);
    return draw(type, (rows > 0 ? rowAt(layout, 0, rows - 1, heads - 1)
                                : rowAt(layout, c.samples - 1, length - 1, heads - 1)) +
                          depth);
  };
  q = drawHeads(a.q, a.query_rows, c.queries, c.heads, c.depth);
  k = drawHeads(a.k, a.key_rows, c.keys, c.keyHeads, c.depth);
  v = drawHeads(a.v, a.key_rows, c.keys, c.keyHeads, c.valueDepth);
  outputGrad = draw(type, std::ssize(filledResults(a, 0)[0]));
  if (c.biased)
    drawBias(c);
  if (a.masked)
    drawMask(c);
  for (gpipe_int sample = 0; c.segmented && sample < c.samples; ++sample)
    for (gpipe_int each = 1 + static_cast<gpipe_int>(random() % 50), i = 0; i < c.queries + c.keys;
         ++i)
      segments.push_back((i < c.queries ? i : i - c.queries) / each << 33U);
  if (c.drops)
    a.dropout = {.matrices = c.heads, .stream = 3, .threshold = -(1 << 30), .scale = 4.0F / 3};
  std::generate_n(std::back_inserter(dropoutKeys), c.drops * 2 * c.samples, std::ref(random));
}

Values Problem::draw(gpipe_type as, gpipe_int count) {
  Values values(count);
  std::normal_distribution<float> normal;
  std::ranges::generate(values, [&] { return normal(random); });
  return decode(as, encode(as, values));
}

void Problem::drawBias(const Case &c) {
  if (gpipe_int distances = c.queries + c.keys - 1; c.isRelative) {
    a.bias = {.offset = c.queries - 1, .position_stride = -1, .head_stride = distances};
    bias = draw(GPIPE_F32, c.heads * distances);
    return;
  }
  gpipe_int size = c.keys;
  auto strideOf = [&](BiasAxes axis, gpipe_int length) {
    return c.biasAxes & axis ? std::exchange(size, size * length) : 0;
  };
  a.bias.offset = c.layout == Layout::Odd ? 5 : 0;
  a.bias.position_stride = strideOf(Queries, c.queries);
  a.bias.head_stride = strideOf(Heads, c.heads);
  a.bias.sample_stride = strideOf(Samples, c.samples);
  bias = draw(GPIPE_F32, a.bias.offset + size);
  for (double &value : bias)
    value = static_cast<float>(value + c.biasLevel);
  // The first key stays, so that only `masksRows` leaves a query with nothing to see.
  for (gpipe_int i = 0; c.mask != 0 && i < size; ++i)
    if ((i % c.keys > 0 && random() % 3 == 0) || (c.masksRows && i / c.keys % 3 == 1))
      bias[a.bias.offset + i] = c.mask;
}

void Problem::drawMask(const Case &c) {
  a.mask = {.sample_stride = 2 * c.keys, .position_stride = c.keys};
  mask.assign(2 * c.samples * c.keys, c.hiding);
  for (gpipe_int sample = 0; sample < c.samples; ++sample) {
    gpipe_span shown = drawSpans(c.keys).front();
    for (gpipe_int key = shown.first; key < shown.first + shown.count; ++key)
      mask[2 * sample * c.keys + key] =
          c.hasHoles && sample > 0 ? std::array<double, 3>{0, 0.5, c.hiding}[random() % 3] : 0;
  }
}

std::vector<gpipe_span> Problem::drawSpans(gpipe_int length) {
  auto below = [&](gpipe_int end) { return static_cast<int>(random() % end); };
  std::vector<gpipe_span> spans;
  int row = below(2);
  for (gpipe_int sample = 0; sample < a.samples; ++sample) {
    int first = below(2) * below(length / 3 + 1), most = static_cast<int>(length) - first;
    int count = below(8) == 0 ? 0 : most - below(2) * below(most);
    spans.push_back({row, first, count});
    row += count + below(3);
  }
  spans.push_back({row + 1, 0, 0});
  return spans;
}

Results run(const Problem &p, const Execute &execute) {
  const gpipe_attention &a = p.a;
  std::vector<Bytes> buffers;
  std::vector<gpipe_operand> operands;
  auto add = [&](gpipe_type type, const Bytes &bytes, gpipe_use use = GPIPE_READS) {
    if (bytes.empty())
      return;
    buffers.push_back(bytes);
    operands.push_back({type, std::ssize(bytes), use});
  };
  Results results = filledResults(a, NAN);
  auto launch = [&](gpipe_function function) {
    execute({.function = function,
             .attention = a,
             .name = "attention",
             .operands = {operands.data(), static_cast<int>(operands.size())}},
            buffers);
  };
  for (const Values *input : {&p.q, &p.k, &p.v})
    add(p.type, encode(p.type, *input));
  for (const Values *input : {&p.bias, &p.mask})
    add(GPIPE_F32, encode(GPIPE_F32, *input));
  add(GPIPE_I64, bytesOf(p.segments));
  for (const Bytes &bytes : {bytesOf(p.dropoutKeys), bytesOf(p.querySpans), bytesOf(p.keySpans)})
    add(GPIPE_I32, bytes);
  add(p.type, encode(p.type, results[0]), GPIPE_WRITES);
  add(GPIPE_F32, encode(GPIPE_F32, Values(2 * a.samples * a.heads * a.queries, NAN)), GPIPE_WRITES);
  launch(GPIPE_ATTENTION);
  results[0] = decode(p.type, buffers.end()[-2]);
  if (!a.trains)
    return {results[0]};

  for (gpipe_operand &operand : operands)
    operand.use = GPIPE_READS;
  add(p.type, encode(p.type, p.outputGrad));
  size_t before = buffers.size() - 1;
  for (size_t i = 1; i < results.size(); ++i)
    add(i < 4 ? p.type : GPIPE_F32, encode(i < 4 ? p.type : GPIPE_F32, results[i]), GPIPE_WRITES);
  launch(GPIPE_ATTENTION_GRAD);
  for (size_t i = before + 1; i < buffers.size(); ++i)
    results[i - before] = decode(operands[i].type, buffers[i]);
  return results;
}

void expectPlainResults(const Results &actual, const Problem &p, bool silencesMaskedRows) {
  Results expected = filledResults(p.a, 0);
  for (gpipe_int sample = 0; sample < p.a.samples; ++sample)
    for (gpipe_int head = 0; head < p.a.heads; ++head) {
      gpipe_span span = Side(p.querySpans, p.a.queries, sample).span;
      for (gpipe_int query = span.first; query < span.first + span.count; ++query)
        addPlainRow(expected, p, sample, head, query, silencesMaskedRows);
    }
  constexpr std::array kNames{"output", "q's gradient", "k's gradient", "v's gradient",
                              "the bias's gradient"};
  for (size_t i = 0; i < (p.a.trains ? kNames.size() : 1); ++i)
    expectClose(actual[i], expected[i], p.type, kNames[i]);
}

} // namespace gpipe::attention_cases
