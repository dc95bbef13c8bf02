#include "Solver/Pairwise.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <ranges>
#include <set>
#include <utility>

namespace gpipe {
namespace {

using Scope = std::vector<int>;
using Table = std::vector<double>;

/// A variable that has left the problem, with its best value for each entry of a table over
/// `scope`.
struct Decision {
  int variable;
  Scope scope;
  std::vector<size_t> values;
};

class Eliminator {
public:
  Eliminator(const std::vector<size_t> &sizes, const std::map<Scope, Table> &given)
      : sizes(&sizes), scopes(sizes.size()), neighbours(sizes.size()) {
    for (const auto &[scope, table] : given)
      add(scope, table);
    for (int variable = 0; variable < std::ssize(sizes); ++variable)
      left.insert(keyOf(variable));
  }

  /// Until it takes a guess to go on. Returns whether any variable is left.
  bool eliminateEasy() {
    constexpr size_t kMostNeighbours = 8, kLargestTable = 1 << 16;
    while (!left.empty()) {
      auto [count, variable] = *left.begin();
      const std::set<int> &others = neighbours[variable];
      if (count > 2 && (left.rbegin()->first > kMostNeighbours ||
                        entriesOf({others.begin(), others.end()}) > kLargestTable))
        return true;
      if ((*sizes)[variable] == 1)
        fix(variable, 0);
      else
        eliminate(variable);
    }
    return false;
  }

  void guess(bool takesFirst) {
    int variable = left.rbegin()->second;
    Table costs((*sizes)[variable]);
    for (const Scope &scope : scopes[variable])
      for (size_t value = 0; value < costs.size(); ++value)
        costs[value] += std::ranges::min(slice(scope, variable, value));
    fix(variable, takesFirst ? 0 : std::ranges::min_element(costs) - costs.begin());
  }

  /// Once none is left.
  double total() const { return tables.contains({}) ? tables.at({}).front() : 0; }

  std::vector<Decision> decisions;

private:
  /// By their neighbours. One that has no choice is as good as none.
  std::pair<size_t, int> keyOf(int variable) const {
    return {(*sizes)[variable] == 1 ? 0 : neighbours[variable].size(), variable};
  }

  size_t entriesOf(const Scope &scope) const {
    size_t entries = 1;
    for (int variable : scope)
      entries *= (*sizes)[variable];
    return entries;
  }

  /// 0 if the scope lacks the variable.
  size_t strideOf(const Scope &scope, int variable) const {
    auto place = std::ranges::find(scope, variable);
    return place == scope.end() ? 0 : entriesOf({place + 1, scope.end()});
  }

  void add(const Scope &scope, const Table &table) {
    Table &sum = tables.try_emplace(scope, table.size()).first->second;
    std::ranges::transform(sum, table, sum.begin(), std::plus());
    for (int variable : scope) {
      scopes[variable].insert(scope);
      neighbours[variable].insert(scope.begin(), scope.end());
      neighbours[variable].erase(variable);
    }
  }

  Table slice(const Scope &scope, int variable, size_t value) const {
    const Table &table = tables.at(scope);
    size_t stride = strideOf(scope, variable);
    Table part;
    for (size_t start = value * stride; start < table.size(); start += stride * (*sizes)[variable])
      part.insert(part.end(), &table[start], &table[start] + stride);
    return part;
  }

  void replace(int variable, const std::map<Scope, Table> &replacements) {
    left.erase(keyOf(variable));
    for (int other : neighbours[variable]) {
      left.erase(keyOf(other));
      neighbours[other].erase(variable);
    }
    for (const Scope &scope : std::exchange(scopes[variable], {})) {
      tables.erase(scope);
      for (int other : scope)
        scopes[other].erase(scope);
    }
    for (const auto &[scope, table] : replacements)
      add(scope, table);
    for (int other : neighbours[variable])
      left.insert(keyOf(other));
  }

  void fix(int variable, size_t value) {
    std::map<Scope, Table> parts;
    for (const Scope &scope : scopes[variable]) {
      Scope rest = scope;
      std::erase(rest, variable);
      parts[rest] = slice(scope, variable, value);
    }
    decisions.push_back({variable, {}, {value}});
    replace(variable, parts);
  }

  /// For each entry of a table over `all`, where that over `scope` has it.
  std::vector<size_t> placesIn(const Scope &scope, const Scope &all) const {
    std::vector<size_t> places{0};
    for (int variable : all)
      for (size_t stride = strideOf(scope, variable); size_t place : std::exchange(places, {}))
        for (size_t value = 0; value < (*sizes)[variable]; ++value)
          places.push_back(place + value * stride);
    return places;
  }

  void eliminate(int variable) {
    Scope others(neighbours[variable].begin(), neighbours[variable].end());
    size_t size = (*sizes)[variable], entries = entriesOf(others);
    Table sums(entries * size), least(entries);
    for (const Scope &scope : scopes[variable]) {
      const Table &table = tables.at(scope);
      std::vector<size_t> places = placesIn(scope, others);
      size_t stride = strideOf(scope, variable);
      for (size_t entry = 0; entry < entries; ++entry)
        for (size_t value = 0; value < size; ++value)
          sums[entry * size + value] += table[places[entry] + value * stride];
    }
    Decision &decision = decisions.emplace_back(variable, others);
    for (size_t entry = 0; entry < entries; ++entry) {
      const double *row = &sums[entry * size];
      least[entry] = row[decision.values.emplace_back(std::min_element(row, row + size) - row)];
    }
    replace(variable, {{others, least}});
  }

  const std::vector<size_t> *sizes;
  std::map<Scope, Table> tables;
  /// By variable.
  std::vector<std::set<Scope>> scopes;
  std::vector<std::set<int>> neighbours;
  std::set<std::pair<size_t, int>> left;
};

/// Tries a few ways to guess, and returns the best one's end.
Eliminator finishByGuesses(const Eliminator &start) {
  // By guess, whether it takes its first value. The last stands for all further ones.
  using Firsts = std::array<bool, 4>;
  size_t guesses = 0;
  auto finish = [&](const Firsts &firsts) {
    Eliminator rest = start;
    for (guesses = 0; rest.eliminateEasy(); ++guesses)
      rest.guess(firsts[std::min(guesses, firsts.size() - 1)]);
    return rest;
  };
  Firsts firsts{true, true, true, true};
  Eliminator best = finish(firsts);
  auto tryInstead = [&](const Firsts &others) {
    if (Eliminator rest = finish(others); rest.total() < best.total()) {
      best = std::move(rest);
      firsts = others;
    }
  };
  if (guesses > 1)
    tryInstead({});
  for (size_t guess = 0; guess < std::min(guesses, firsts.size()); ++guess) {
    Firsts changed = firsts;
    changed[guess] = !changed[guess];
    tryInstead(changed);
  }
  return best;
}

} // namespace

int PairwiseProblem::addVariable(std::vector<double> costs) {
  auto number = static_cast<int>(sizes.size());
  sizes.push_back(costs.size());
  tables[{number}] = std::move(costs);
  return number;
}

void PairwiseProblem::addCost(int first, int second,
                              const std::function<double(size_t, size_t)> &cost) {
  size_t rows = sizes[first], columns = sizes[second];
  Table &table =
      tables.try_emplace({std::min(first, second), std::max(first, second)}, rows * columns)
          .first->second;
  for (size_t row = 0; row < rows; ++row)
    for (size_t column = 0; column < columns; ++column)
      table[first < second ? row * columns + column : column * rows + row] += cost(row, column);
}

std::vector<size_t> PairwiseProblem::solve() const {
  Eliminator start(sizes, tables);
  start.eliminateEasy();
  std::vector<Decision> decisions = std::exchange(start.decisions, {});
  std::ranges::move(finishByGuesses(start).decisions, std::back_inserter(decisions));
  std::vector<size_t> values(sizes.size());
  for (const Decision &decision : std::views::reverse(decisions)) {
    size_t entry = 0;
    for (int variable : decision.scope)
      entry = entry * sizes[variable] + values[variable];
    values[decision.variable] = decision.values[entry];
  }
  return values;
}

} // namespace gpipe
