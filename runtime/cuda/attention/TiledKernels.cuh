// Attention in the manner of FlashAttention. A block owns a tile of one result, and walks along the
// scores that feed it, computing each tile of them as it goes. No two blocks add to one element, so
// every sum has a fixed order.

#pragma once

#include "cuda/attention/Head.cuh"

namespace gpipe::runtime::cuda::tiles {

/// Asking for no more blocks on a multiprocessor keeps ptxas from spilling registers to fit them.
[[maybe_unused]] constexpr int kBlocksAtOnce = 2;

/// A result [samples, positions, heads, depth], cut into pieces of one tile by `kWidth`.
struct Pieces {
  gpipe_int samples, positions, heads, depth;

  __host__ __device__ gpipe_int down() const { return (positions + kTile - 1) / kTile; }
  __host__ __device__ gpipe_int across() const {
    return (depth + kWidth * kTile - 1) / (kWidth * kTile);
  }
};

/// `row` counts from the start of the sample's span.
struct Piece {
  unsigned sample, head;
  int row, column;
};

enum class Result : uint8_t { Output, QGrad, KGrad, VGrad, BiasGrad };

__host__ __device__ constexpr bool isByKey(Result result) {
  return result == Result::KGrad || result == Result::VGrad;
}

__host__ __device__ inline Pieces piecesOf(Result result, const gpipe_attention &a) {
  gpipe_int depth = result == Result::QGrad || result == Result::KGrad ? a.depth : a.value_depth;
  return isByKey(result) ? Pieces{a.samples, a.keys, a.key_heads, depth}
                         : Pieces{a.samples, a.queries, a.heads, depth};
}

/// This block's piece. Under a causal mask late queries and early keys take longest, so they start
/// first.
__device__ __forceinline__ Piece findPiece(Result result, const gpipe_attention &a) {
  Pieces pieces = piecesOf(result, a);
  auto down = static_cast<unsigned>(pieces.down()), across = static_cast<unsigned>(pieces.across()),
       heads = static_cast<unsigned>(pieces.heads);
  unsigned row = blockIdx.x / across % down, head = blockIdx.x / across / down;
  return {head / heads, head % heads,
          static_cast<int>(isByKey(result) ? row : down - 1 - row) * kTile,
          static_cast<int>(blockIdx.x % across) * kWidth * kTile};
}

/// What to subtract from a row's scores: minus infinity less itself would be NaN.
__device__ __forceinline__ float shiftFor(float maximum) {
  return maximum == -INFINITY ? 0.0F : maximum;
}

/// Calls `visit` with the place of each element of a thread's share.
template <typename Tiles, typename Visit>
__device__ __forceinline__ void forEachElement(Visit visit) {
#pragma unroll
  for (int i = 0; i < Tiles::kRows; ++i) {
#pragma unroll
    for (int j = 0; j < Tiles::kColumns; ++j)
      visit(i, j);
  }
}

/// A tile of the output before its division, with each row's largest score and sum of weights.
template <typename Tiles>
struct WeightedSums {
  __device__ __forceinline__ void compute(typename Tiles::Factors &factors, const Head &head,
                                          int firstQuery, int column, Range keys) {
    forEachElement<Tiles>([&](int i, int j) {
      maxima[i] = -INFINITY;
      totals[i] = 0;
      for (auto &sum : sums)
        sum[i][j] = 0;
    });
    RandomRow random = head.randomMatrix();
    for (int firstKey = keys.first; firstKey < keys.end; firstKey += kTile) {
      typename Tiles::Share scores;
      Tiles::multiplyTransposed(scores, factors, head.q(firstQuery), head.k(firstKey));
      float raised[Tiles::kRows] = {};
      forEachElement<Tiles>([&](int i, int j) {
        int query = firstQuery + Tiles::rowOf(i), key = firstKey + Tiles::columnOf(j);
        scores[i][j] = query < head.queries.end() && key < keys.end
                           ? head.score(scores[i][j], query, key).value
                           : -INFINITY;
        raised[i] = fmaxf(j == 0 ? maxima[i] : raised[i], scores[i][j]);
      });
      Tiles::combineRows(raised, [](float x, float y) { return fmaxf(x, y); });
#pragma unroll
      for (int i = 0; i < Tiles::kRows; ++i) {
        float shift = shiftFor(raised[i]), decay = expf(maxima[i] - shift);
        maxima[i] = raised[i];
        totals[i] *= decay;
#pragma unroll
        for (int j = 0; j < Tiles::kColumns; ++j) {
          scores[i][j] = expf(scores[i][j] - shift);
          totals[i] += scores[i][j];
          if (!head.keeps(random, firstQuery + Tiles::rowOf(i), firstKey + Tiles::columnOf(j)))
            scores[i][j] = 0;
          for (auto &sum : sums)
            sum[i][j] *= decay;
        }
      }
      Tiles::accumulate(sums, factors, scores, head.queries.end() - firstQuery,
                        head.v(firstKey).from(0, column));
    }
  }

  typename Tiles::Share sums[kWidth];
  float maxima[Tiles::kRows], totals[Tiles::kRows];
};

template <typename Tiles>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce) attend(TiledArguments arguments) {
  __shared__ typename Tiles::Factors factors;
  const gpipe_attention &a = arguments.attention;
  Piece piece = findPiece(Result::Output, a);
  Head head(arguments, piece.sample, piece.head);
  int firstQuery = head.queries.span.first + piece.row, rows = head.queries.span.count - piece.row;
  if (rows <= 0 || head.isLeftOut())
    return;
  if (arguments.mendsMaskedRows &&
      __syncthreads_count(
          head.isWhollyMasked(firstQuery + static_cast<int>(threadIdx.x) % withinTile(rows))) == 0)
    return;

  WeightedSums<Tiles> weighted;
  auto &[sums, maxima, totals] = weighted;
  // A blind query weighs the hidden keys too, so its tile starts again.
  for (Range keys = head.visibleKeys(firstQuery), all = head.allKeys();; keys = all) {
    weighted.compute(factors, head, firstQuery, piece.column, keys);
    bool isBlind = false;
#pragma unroll
    for (int i = 0; i < Tiles::kRows; ++i)
      isBlind |= Tiles::rowOf(i) < rows && maxima[i] <= kBlind;
    if (!a.leaks || (keys.first == all.first && keys.end == all.end) ||
        __syncthreads_count(isBlind) == 0)
      break;
  }

  Tiles::combineRows(totals, [](float x, float y) { return x + y; });
#pragma unroll
  for (int i = 0; i < Tiles::kRows; ++i) {
    // Unless `safe`, a row of minus infinity gets zero times infinity: NaN, as in a plain softmax.
    // Nothing reads the results of a sample that has been left no keys.
    float factor = (a.safe || head.keys.span.count == 0) && totals[i] == 0 ? 0.0F : 1 / totals[i];
    // Dropout's scale comes last, since the weights are rounded to 16 bits and 1 is exact.
    for (auto &sum : sums)
      for (float &element : sum[i])
        element *= factor * head.scaleOfKept();
    if (piece.column != 0 || !Tiles::leadsRow() || Tiles::rowOf(i) >= rows)
      continue;
    int query = firstQuery + Tiles::rowOf(i);
    if (!arguments.mendsMaskedRows)
      head.statistics(query) = {shiftFor(maxima[i]), factor};
    else if (head.isWhollyMasked(query))
      arguments.buffers.statistics[head.rowIndex(query)] = kSilencingLogSum;
  }
  store<Tiles>(
      head.byQuery(arguments.buffers.output, a.value_depth, firstQuery).from(0, piece.column),
      sums);
}

/// What a tile of scores passes on to a gradient: to v's the weights, to the bias's their own
/// gradients, and otherwise those of the products. For k and v the tile is transposed.
template <typename Tiles, Result Gradient>
__device__ __forceinline__ void computeWeights(typename Tiles::Share &weights,
                                               typename Tiles::Factors &factors, const Head &head,
                                               int firstQuery, int firstKey) {
  constexpr bool kByKey = isByKey(Gradient);
  auto multiply = [&](typename Tiles::Share &result, const Matrix &queries, const Matrix &keys) {
    Tiles::multiplyTransposed(result, factors, kByKey ? keys : queries, kByKey ? queries : keys);
  };
  typename Tiles::Share weightGrads = {};
  multiply(weights, head.q(firstQuery), head.k(firstKey));
  if constexpr (Gradient != Result::VGrad)
    multiply(weightGrads, head.outputGrad(firstQuery), head.v(firstKey));
  RandomRow random = head.randomMatrix();
  forEachElement<Tiles>([&](int i, int j) {
    int query = firstQuery + (kByKey ? Tiles::columnOf(j) : Tiles::rowOf(i)),
        key = firstKey + (kByKey ? Tiles::rowOf(i) : Tiles::columnOf(j));
    float weight = 0;
    if (query < head.queries.end() && key < head.keys.end()) {
      RowStatistics row = head.statistics(query);
      Score score = head.score(weights[i][j], query, key);
      float kept = head.keeps(random, query, key) ? head.scaleOfKept() : 0;
      weight = expf(score.value - row.maximum) * row.factor;
      weight *= Gradient == Result::VGrad
                    ? kept
                    : weightGrads[i][j] * kept - head.arguments.workspace[head.rowIndex(query)];
      if (Gradient == Result::QGrad || Gradient == Result::KGrad)
        weight *= score.slope;
      // Only a blind query has weights where the mask has replaced the bias.
      if (Gradient == Result::BiasGrad && (head.a.fills & GPIPE_FILLS_BIAS) != 0 &&
          row.maximum <= kBlind)
        weight = 0;
    }
    weights[i][j] = weight;
  });
  __syncthreads();
}

template <typename Tiles>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    findQueryGradient(TiledArguments arguments) {
  __shared__ typename Tiles::Factors factors;
  const gpipe_attention &a = arguments.attention;
  Piece piece = findPiece(Result::QGrad, a);
  Head head(arguments, piece.sample, piece.head);
  int firstQuery = head.queries.span.first + piece.row, rows = head.queries.span.count - piece.row;
  if (rows <= 0 || head.isLeftOut())
    return;
  bool isBlind = a.leaks && __syncthreads_count(head.isBlind(
                                firstQuery + static_cast<int>(threadIdx.x) % withinTile(rows))) > 0;
  Range keys = isBlind ? head.allKeys() : head.visibleKeys(firstQuery);
  typename Tiles::Share sums[kWidth] = {}, weights;
  for (int firstKey = keys.first; firstKey < keys.end; firstKey += kTile) {
    computeWeights<Tiles, Result::QGrad>(weights, factors, head, firstQuery, firstKey);
    Tiles::accumulate(sums, factors, weights, rows, head.k(firstKey).from(0, piece.column));
  }
  store<Tiles>(head.byQuery(arguments.buffers.qGrad, a.depth, firstQuery).from(0, piece.column),
               sums);
}

/// That of the keys or of the values.
template <typename Tiles, Result Gradient>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    findKeyGradient(TiledArguments arguments) {
  __shared__ typename Tiles::Factors factors;
  const gpipe_attention &a = arguments.attention;
  Piece piece = findPiece(Gradient, a);
  auto group = static_cast<unsigned>(a.heads / a.key_heads);
  Head head(arguments, piece.sample, piece.head * group);
  int firstKey = head.keys.span.first + piece.row, rows = head.keys.span.count - piece.row;
  if (rows <= 0 || head.isLeftOut())
    return;
  typename Tiles::Share sums[kWidth] = {}, weights;
#pragma unroll 1
  for (unsigned member = 0; member < group; ++member, ++head.head) {
    Range queries = head.weighingQueries(firstKey);
    for (int firstQuery = queries.first; firstQuery < queries.end; firstQuery += kTile) {
      // Or else ptxas keeps all that follows from the keys in registers, and spills some.
      asm volatile("" : "+r"(firstKey));
      computeWeights<Tiles, Gradient>(weights, factors, head, firstQuery, firstKey);
      Tiles::accumulate(
          sums, factors, weights, rows,
          (Gradient == Result::KGrad ? head.q(firstQuery) : head.outputGrad(firstQuery))
              .from(0, piece.column));
    }
  }
  Matrix result = Gradient == Result::KGrad
                      ? head.byKey(arguments.buffers.kGrad, a.depth, firstKey)
                      : head.byKey(arguments.buffers.vGrad, a.value_depth, firstKey);
  store<Tiles>(result.from(0, piece.column), sums);
}

/// A block walks down one diagonal of tiles. For a relative bias, it adds them up, and leaves the
/// sum of each of their own diagonals in the workspace.
template <typename Tiles>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    findBiasGradient(TiledArguments arguments) {
  __shared__ union {
    typename Tiles::Factors factors;
    float tile[kTile][kTile + 1];
  } shared;
  const gpipe_attention &a = arguments.attention;
  auto diagonals = static_cast<unsigned>(tileDiagonalsOf(a)),
       heads = static_cast<unsigned>(a.heads);
  Head head(arguments, blockIdx.x / diagonals / heads, blockIdx.x / diagonals % heads);
  int distance =
      (static_cast<int>(blockIdx.x % diagonals) - static_cast<int>(a.queries - 1) / kTile) * kTile;
  int firstQuery = head.queries.span.first + (distance < 0 ? -distance : 0),
      firstKey = head.keys.span.first + (distance < 0 ? 0 : distance);
  bool isHidden = !a.leaks && (firstKey - firstQuery - kTile >= a.ahead ||
                               firstQuery - firstKey - kTile >= a.behind);
  typename Tiles::Share sums = {}, weights;
  for (; !isHidden && firstQuery < head.queries.end() && firstKey < head.keys.end();
       firstQuery += kTile, firstKey += kTile) {
    computeWeights<Tiles, Result::BiasGrad>(weights, shared.factors, head, firstQuery, firstKey);
    forEachElement<Tiles>([&](int i, int j) {
      int query = firstQuery + Tiles::rowOf(i), key = firstKey + Tiles::columnOf(j);
      sums[i][j] += weights[i][j];
      if (!hasRelativeBias(a) && query < head.queries.end() && key < head.keys.end())
        arguments.buffers
            .biasGrad[((head.sample * a.queries + query) * a.heads + head.head) * a.keys + key] =
            weights[i][j];
    });
  }
  if (!hasRelativeBias(a))
    return;
  forEachElement<Tiles>(
      [&](int i, int j) { shared.tile[Tiles::rowOf(i)][Tiles::columnOf(j)] = sums[i][j]; });
  __syncthreads();
  float sum = 0;
  for (int row = 0, column = static_cast<int>(threadIdx.x) - kTile; row < kTile; ++row, ++column)
    sum += column >= 0 && column < kTile ? shared.tile[row][column] : 0.0F;
  arguments.workspace[a.samples * a.heads * a.queries +
                      static_cast<gpipe_int>(blockIdx.x) * kThreads + threadIdx.x] = sum;
}

template <typename Tiles, Result Written>
const void *entryFor() {
  if constexpr (Written == Result::Output)
    return GPIPE_ENTRY((&attend<Tiles>));
  else if constexpr (Written == Result::QGrad)
    return GPIPE_ENTRY((&findQueryGradient<Tiles>));
  else
    return GPIPE_ENTRY((&findKeyGradient<Tiles, Written>));
}

template <typename Tiles, Result Written>
AttentionLaunch launchFor(const gpipe_attention &a) {
  Pieces pieces = piecesOf(Written, a);
  return {entryFor<Tiles, Written>(),
          pieces.samples * pieces.heads * pieces.down() * pieces.across(), kThreads};
}

template <typename Tiles>
AttentionLaunches planProducts(const gpipe_attention &a, bool isBackward) {
  if (!isBackward)
    return {launchFor<Tiles, Result::Output>(a)};
  AttentionLaunches launches{launchFor<Tiles, Result::QGrad>(a), launchFor<Tiles, Result::KGrad>(a),
                             launchFor<Tiles, Result::VGrad>(a)};
  if (a.trains_bias)
    launches.emplace_back(GPIPE_ENTRY(&findBiasGradient<Tiles>),
                          a.samples * a.heads * tileDiagonalsOf(a), kThreads);
  return launches;
}

} // namespace gpipe::runtime::cuda::tiles
