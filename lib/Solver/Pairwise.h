// Minimises a sum of costs, each of one choice or of two: a partitioned boolean quadratic problem.

#pragma once

#include <functional>
#include <map>
#include <vector>

namespace gpipe {

/// Variable elimination is exact, and quick wherever few values are live at once: in chains,
/// residual blocks and nested skips. A variable that many others depend on, such as a mask for all
/// layers, is guessed instead: as the value that suits them best, or as its first if that ends
/// better.
class PairwiseProblem {
public:
  /// Returns its number. `costs` has one for each value that it may take.
  int addVariable(std::vector<double> costs);
  void addCost(int first, int second, const std::function<double(size_t, size_t)> &cost);

  /// Each variable's value. Ties go to the lower.
  std::vector<size_t> solve() const;

private:
  std::vector<size_t> sizes;
  /// By their variables, in rising order. The last counts fastest.
  std::map<std::vector<int>, std::vector<double>> tables;
};

} // namespace gpipe
