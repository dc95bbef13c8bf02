// The backward pass of Hopper's attention. One kernel makes the queries' gradient and another those
// of the keys and values, each from scores of its own. That takes seven products instead of five,
// but no two warpgroups add to one element, so every sum has a fixed order without any waiting.

#pragma once

#include "cuda/attention/HopperOwner.cuh"

namespace gpipe::runtime::cuda::hopper {

/// By query, it owns q, the output's gradient and the output, and k and v stream past. By key, it
/// owns k and v, and the first two stream past, so its scores are transposed.
template <typename T, int Panels, bool ByKey>
class Backward : Owner<T, Panels, ByKey> {
  using Base = Owner<T, Panels, ByKey>;
  using Base::a, Base::item, Base::number, Base::x;
  /// Deep tiles leave no registers for the products of two steps at once, and by key none for the
  /// own tiles either.
  static constexpr bool kOverlapsSteps = Panels == 1, kHoldsOwn = Panels == 1 || !ByKey;
  static constexpr int kGradients = ByKey ? 2 : 1;

public:
  using Ring = hopper::Ring<Panels, ByKey ? 2 : 3, ByKey>;
  using Base::Base;

  __device__ __forceinline__ void run(Reader<Ring> &reader) {
    auto &own = reader.ring.own[number];
    if constexpr (!ByKey) {
      Place place = Base::place();
      unrolled<2>([&](int half) {
        logSums[half] = place.has(half) ? x.pass.buffers.statistics[2 * place.indexOf(a, half)] : 0;
      });
    }
    reader.awaitOwn();
    if constexpr (!ByKey)
      findRowProducts(own[1], own[2]);
    if constexpr (kHoldsOwn) {
      Fragments held[2][Panels];
      unrolled<2 * Panels>([&](int i) { load(held[i % 2][i / 2], own[i % 2][i / 2]); });
      reader.ring.ownHandover.release();
      passHeads(reader, held[0], held[1]);
    } else {
      passHeads(reader, own[0], own[1]);
      reader.ring.ownHandover.release();
    }

    if (ByKey && a.masked)
      clearHiddenKeys();
    Place place = Base::place();
    Base::store(x.results[0], place, gradients[0], {a.scale, a.scale});
    if constexpr (ByKey)
      Base::store(x.results[1], place, gradients[1], {Base::scaleOfKept(), Base::scaleOfKept()});
  }

private:
  /// Their scores were not hidden, which spoils no other row.
  __device__ __forceinline__ void clearHiddenKeys() {
    Range shown = item.get(&Task::shown, number);
    unrolled<kGradients * Panels>([&](int part) {
      unrolled<Sums::kCount>([&](int i) {
        if (int row = Sums::rowOf(Sums::halfOf(i)); row < shown.first || row >= shown.end)
          gradients[part / Panels][part % Panels][i] = 0;
      });
    });
  }

  /// Each row's sum of probabilities times their gradients equals that of the output times its
  /// gradient. The keys' kernel reads them too.
  __device__ __forceinline__ void findRowProducts(Panel (&gradient)[Panels],
                                                  Panel (&output)[Panels]) {
    unrolled<Panels>([&](int panel) {
      Fragments slopes, values;
      load(slopes, gradient[panel]);
      load(values, output[panel]);
      unrolled<4 * kSteps>([&](int i) {
        Pack<T, 2> left = splitPair<T>(slopes.steps[i / 4][i % 4]),
                   right = splitPair<T>(values.steps[i / 4][i % 4]);
        products[i % 2] += float(left[0]) * float(right[0]) + float(left[1]) * float(right[1]);
      });
    });
    Place place = Base::place();
    unrolled<2>([&](int half) {
      products[half] = combineRow<gpipe::cuda::sum>(products[half]);
      if (place.has(half) && lane() % 4 == 0)
        x.pass.workspace[place.indexOf(a, half)] = products[half];
    });
  }

  template <typename Left>
  __device__ __forceinline__ void passHeads(Reader<Ring> &reader, Left &first, Left &second) {
    Range stream = item.get(&Task::stream), seen = item.get(&Task::seen, number);
#pragma unroll 1
    for (int round = 0; round < (ByKey ? x.group : 1); ++round)
      reader.pass(stream, seen,
                  [&] { walk(reader, first, second, seen, Base::randomMatrix(round)); });
  }

  template <typename Left>
  __device__ __forceinline__ void walk(Reader<Ring> &reader, Left &first, Left &second, Range seen,
                                       RandomRow random) {
    int last = -1;
    pinGradients();
#pragma unroll 1
    for (int step = seen.first; step < seen.end; ++step) {
      int stage = reader.next();
      auto &streamed = reader.ring.streamed[stage];
      const auto &rowValues = reader.ring.rowValues[ByKey ? stage : 0];
      Sums weights, weightGrads;
      beginProducts();
      Base::startScores(weights, first, streamed[0]);
      Base::startScores(weightGrads, second, streamed[1]);
      uint32_t kept = Base::drops() ? Base::keptIn(step, random) : 0;
      awaitProducts<1>();
      if (last >= 0)
        reader.release(last);
      last = stage;

      pin(weights);
      Base::hide(weights, step);
      forEachElement(logSums, rowValues[0], [&](int i, float logSum) {
        weights[i] = quickExp2(fmaf(weights[i], Base::exponentScale(), -logSum));
      });
      awaitProducts<0>();
      Fragments factors[kGradients];
      findFactors(factors, weights, weightGrads, rowValues[1], kept);
      beginProducts();
      unrolled<kGradients>([&](int i) { Base::startSums(gradients[i], factors[i], streamed[i]); });
      endProducts();
      if constexpr (!kOverlapsSteps)
        awaitProducts<0>();
    }
    awaitProducts<0>();
    pinGradients();
    reader.release(last);
  }

  /// The scores' gradients, and by key also the weights that dropout keeps.
  __device__ __forceinline__ void findFactors(Fragments (&factors)[kGradients], Sums &weights,
                                              Sums &weightGrads, const float *columnProducts,
                                              uint32_t kept) const {
    pin(weightGrads);
    if (Base::drops())
      unrolled<Sums::kCount>(
          [&](int i) { weightGrads[i] *= (kept >> i & 1) != 0 ? a.dropout.scale : 0; });
    Sums scoreGrads;
    forEachElement(products, columnProducts, [&](int i, float product) {
      scoreGrads[i] = (weightGrads[i] - product) * weights[i];
    });
    unrolled<kGradients>([&](int i) { round<T>(factors[i], i == 0 ? scoreGrads : weights); });
    if (ByKey && Base::drops())
      drop(factors[kGradients - 1], kept);
    unrolled<kGradients>([&](int i) { pin(factors[i]); });
  }

  /// Gives each element of a share its query's value, from those of the rows or of the columns.
  template <typename Visit>
  __device__ __forceinline__ static void forEachElement(Pack<float, 2> ofRows,
                                                        const float *ofColumns, Visit visit) {
    unrolled<Sums::kCount / 4>([&](int eighth) {
      Pack<float, 2> values = ofRows;
      if constexpr (ByKey)
        values = gpipe::cuda::load<2>(ofColumns + 8 * eighth + Sums::firstColumn());
      unrolled<4>([&](int i) { visit(4 * eighth + i, values[ByKey ? i % 2 : i / 2]); });
    });
  }

  __device__ __forceinline__ void pinGradients() {
    unrolled<kGradients * Panels>([&](int i) { pin(gradients[i / Panels][i % Panels]); });
  }

  Sums gradients[kGradients][Panels] = {};
  Pack<float, 2> logSums{}, products{};
};

} // namespace gpipe::runtime::cuda::hopper
