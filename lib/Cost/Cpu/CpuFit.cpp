// Each round divides every measured time among its items, as the prices so far would, and then sets
// each price to its item's time over its count. This is expectation maximisation for a Poisson
// model: prices stay positive, and predictions add up to the measured total, as a step needs.

#include "Cost/Cpu/CpuFit.h"

#include "Cost/Cpu/CpuCost.h"

#include <numeric>

namespace gpipe {
namespace {

constexpr int kRounds = 2000;
/// Each nominal price counts as a measurement that took this part of the whole time.
constexpr double kNominalWeight = 2e-4;

struct Sample {
  std::vector<double> counts;
  double timeUs;

  double predictUs(const std::vector<double> &prices) const {
    return std::inner_product(counts.begin(), counts.end(), prices.begin(), 0.0);
  }
};

} // namespace

std::vector<double> fitCpuPrices(std::span<const Profile::Routine> routines, int threads) {
  std::vector<double> prices = pricesOf({});
  std::vector<Sample> samples;
  double measuredUs = 0, nominalUs = 0;
  for (const auto &[members, calls, totalUs] : routines) {
    Sample &sample = samples.emplace_back(countCpuItems(members.front(), threads), totalUs);
    for (double &count : sample.counts)
      count *= calls;
    measuredUs += totalUs;
    nominalUs += sample.predictUs(prices);
  }
  if (samples.empty())
    return prices;

  double priorUs = kNominalWeight * measuredUs;
  std::vector<double> counts(kCpuItems);
  for (size_t item = 0; item < kCpuItems; ++item) {
    prices[item] *= measuredUs / nominalUs;
    counts[item] = priorUs / prices[item];
    for (const Sample &sample : samples)
      counts[item] += sample.counts[item];
  }
  for (int round = 0; round < kRounds; ++round) {
    std::vector<double> timesUs(kCpuItems, priorUs);
    for (const Sample &sample : samples) {
      double ratio = sample.timeUs / sample.predictUs(prices);
      for (size_t item = 0; item < kCpuItems; ++item)
        timesUs[item] += ratio * sample.counts[item] * prices[item];
    }
    for (size_t item = 0; item < kCpuItems; ++item)
      prices[item] = timesUs[item] / counts[item];
  }
  return prices;
}

} // namespace gpipe
