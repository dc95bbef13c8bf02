// The solver for pairwise costs, against brute force.

#include "Solver/Pairwise.h"

#include <gtest/gtest.h>

#include <random>

namespace gpipe {
namespace {

constexpr size_t kValues = 3;

class RandomCosts {
public:
  RandomCosts(unsigned seed, int count) : random(seed) {
    for (int variable = 0; variable < count; ++variable)
      problem.addVariable(own.emplace_back(draw(kValues)));
  }

  void join(int first, int second, std::vector<double> costs) {
    problem.addCost(first, second, [&](size_t x, size_t y) { return costs[x * kValues + y]; });
    pairs.push_back({first, second, std::move(costs)});
  }

  std::vector<double> draw(size_t count) {
    std::vector<double> costs(count);
    for (double &cost : costs)
      cost = static_cast<double>(random() % 100);
    return costs;
  }

  double costOf(const std::vector<size_t> &values) const {
    double total = 0;
    for (size_t variable = 0; variable < own.size(); ++variable)
      total += own[variable][values[variable]];
    for (const auto &[first, second, costs] : pairs)
      total += costs[values[first] * kValues + values[second]];
    return total;
  }

  double least() const {
    std::vector<size_t> values(own.size());
    for (double best = costOf(values);; best = std::min(best, costOf(values))) {
      size_t digit = 0;
      while (digit < values.size() && ++values[digit] == kValues)
        values[digit++] = 0;
      if (digit == values.size())
        return best;
    }
  }

  std::mt19937 random;
  PairwiseProblem problem;

private:
  struct Pair {
    int first, second;
    std::vector<double> costs;
  };

  std::vector<std::vector<double>> own;
  std::vector<Pair> pairs;
};

TEST(Pairwise, IsExactOnSmallGraphsOfAnyDensity) {
  constexpr int kCount = 8;
  for (unsigned seed = 0; seed < 100; ++seed) {
    RandomCosts costs(seed, kCount);
    for (int first = 0; first < kCount; ++first)
      for (int second = 0; second < kCount; ++second)
        if (first != second && costs.random() % 200 < seed)
          costs.join(first, second, costs.draw(kValues * kValues));
    EXPECT_EQ(costs.costOf(costs.problem.solve()), costs.least()) << seed;
  }
}

TEST(Pairwise, AValueThatAllLayersReadStaysWholeIfThatServesThemAll) {
  // The first value of variable 0 suits every reader, and each other only one that has it too.
  constexpr int kCount = 12;
  constexpr double kDear = 1e4;
  for (unsigned seed = 0; seed < 3; ++seed) {
    RandomCosts costs(seed, kCount);
    for (int reader = 1; reader < kCount; ++reader) {
      costs.join(0, reader, {0, 0, 0, kDear, 0, kDear, kDear, kDear, 0});
      costs.join(reader, reader % (kCount - 1) + 1, {0, 0, 0, 0, kDear, 0, 0, 0, kDear});
    }
    EXPECT_EQ(costs.costOf(costs.problem.solve()), costs.least()) << seed;
  }
}

} // namespace
} // namespace gpipe
