// The forward pass of Hopper's attention. Its statistics are each row's logarithm of its sum.

#pragma once

#include "cuda/attention/HopperOwner.cuh"

namespace gpipe::runtime::cuda::hopper {

/// Calls `take(step, hasNext)`. That is a constant, since ptxas serialises products in a branch.
template <typename Take>
__device__ __forceinline__ void forEachStep(Range steps, Take take) {
#pragma unroll 1
  for (int step = steps.first; step < steps.end - 1; ++step)
    take(step, std::true_type());
  take(steps.end - 1, std::false_type());
}

template <typename T, int Panels>
class Forward : Owner<T, Panels, false> {
  using Base = Owner<T, Panels, false>;
  using Base::a, Base::item, Base::number, Base::x;

public:
  using Ring = hopper::Ring<Panels, 1, false>;
  using Base::Base;

  __device__ __forceinline__ void run(Reader<Ring> &reader) {
    auto &own = reader.ring.own[number][0];
    Range stream = item.get(&Task::stream), seen = item.get(&Task::seen, number);
    reader.awaitOwn();
    unrolled<Panels>([&](int i) { load(queries[i], own[i]); });
    reader.ring.ownHandover.release();
    reader.pass(stream, seen, [&] { walk(reader, seen); });

    Pack<float, 2> factors;
    Place place = Base::place();
    unrolled<2>([&](int half) {
      float total = combineRow<gpipe::cuda::sum>(totals[half]);
      // Unless `safe`, a blind query gets NaN, as in a plain softmax.
      bool isSilent = total == 0 && (a.safe || Base::streamedRows == 0);
      factors[half] = isSilent ? 0 : __fdividef(Base::scaleOfKept(), total);
      if (a.trains && place.has(half) && lane() % 4 == 0)
        x.pass.buffers.statistics[2 * place.indexOf(a, half)] =
            isSilent ? INFINITY : shifts[half] + __log2f(total);
    });
    Base::store(x.results[0], place, output, factors);
  }

private:
  /// The next step's scores are multiplied while this one's weights are found.
  __device__ __forceinline__ void walk(Reader<Ring> &reader, Range seen) {
    Sums scores, exponents;
    int last = -1, stage = reader.next();
    auto startScores = [&](int from) {
      beginProducts();
      Base::startScores(scores, queries, reader.ring.streamed[from][0]);
    };
    auto takeScores = [&] {
      pin(scores);
      unrolled<Sums::kCount>([&](int i) { exponents[i] = scores[i] * Base::exponentScale(); });
    };
    startScores(stage);
    awaitProducts<0>();
    takeScores();
    forEachStep(seen, [&]<bool HasNext>(int step, std::bool_constant<HasNext>) {
      int next = HasNext ? reader.next() : stage;
      Base::hide(exponents, step);
      pin(exponents);
      awaitProducts<0>();
      pinOutput();
      if constexpr (HasNext)
        startScores(next);
      if (last >= 0)
        reader.release(last);

      Fragments weights;
      weigh(weights, exponents);
      if (Base::drops())
        drop(weights, Base::keptIn(step, random));
      pin(weights);
      pinOutput();
      awaitProducts<0>();
      beginProducts();
      Base::startSums(output, weights, reader.ring.streamed[stage][1]);
      endProducts();
      if constexpr (HasNext)
        takeScores();
      last = stage;
      stage = next;
    });
    awaitProducts<0>();
    pinOutput();
    reader.release(last);
  }

  __device__ __forceinline__ void pinOutput() {
    unrolled<Panels>([&](int i) { pin(output[i]); });
  }

  /// A row's shift need not be its maximum, as long as no weight grows too large for 16 bits. So
  /// most steps find no maximum, and leave the earlier sums alone.
  __device__ __forceinline__ void weigh(Fragments &weights, Sums &exponents) {
    constexpr float kMostWeight = 1024;
    Pack<float, 2> sums{};
    auto isAstray = [&](int half) { return shifts[half] == -INFINITY || sums[half] > kMostWeight; };
    if (__ballot_sync(kWholeWarp, shifts[0] != -INFINITY || shifts[1] != -INFINITY) != 0)
      sums = exponentiate(weights, exponents);
    if (__ballot_sync(kWholeWarp, isAstray(0) || isAstray(1)) != 0) {
      // Only the row's own scores decide, so that its bits do not depend on its neighbours.
      unrolled<2>([&](int half) {
        shiftTo(exponents, half, combineRow<larger>(isAstray(half) ? 1 : 0) != 0);
      });
      sums = exponentiate(weights, exponents);
    }
    unrolled<2>([&](int half) { totals[half] += sums[half]; });
  }

  /// Gives this thread's sums of the weights.
  __device__ __forceinline__ Pack<float, 2> exponentiate(Fragments &weights,
                                                         Sums &exponents) const {
    Pack<float, 2> sums{};
    unrolled<Sums::kCount / 2>([&](int pair) {
      // Minus infinity less itself would be NaN.
      float shift = shifts[pair % 2] == -INFINITY ? 0 : shifts[pair % 2];
      float first = quickExp2(exponents[2 * pair] - shift),
            second = quickExp2(exponents[2 * pair + 1] - shift);
      sums[pair % 2] += first + second;
      weights.steps[pair / 4][pair % 4] = roundPair<T>(first, second);
    });
    return sums;
  }

  /// If a row `moves`, its shift becomes its maximum.
  __device__ __forceinline__ void shiftTo(Sums &exponents, int half, bool moves) {
    float largest = shifts[half];
    unrolled<Sums::kCount>(
        [&](int i) { largest = Sums::halfOf(i) == half ? fmaxf(largest, exponents[i]) : largest; });
    largest = combineRow<larger>(largest);
    float decay = moves && largest != -INFINITY ? quickExp2(shifts[half] - largest) : 1;
    shifts[half] = moves ? largest : shifts[half];
    totals[half] *= decay;
    unrolled<Panels * Sums::kCount>([&](int i) {
      if (Sums::halfOf(i) == half)
        output[i / Sums::kCount][i % Sums::kCount] *= decay;
    });
  }

  RandomRow random = Base::randomMatrix();
  Fragments queries[Panels];
  Sums output[Panels] = {};
  Pack<float, 2> shifts{-INFINITY, -INFINITY}, totals{};
};

} // namespace gpipe::runtime::cuda::hopper
