#include "Solver/Ideals.h"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <queue>
#include <ranges>
#include <set>

namespace gpipe::solver {
namespace {

constexpr size_t kMostExtras = 256;

/// Walks along the prefixes of an order.
class Frontier {
public:
  Frontier(const Hypergraph &graph, const Order &order, Work &work)
      : graph(graph), order(order), positionOf(positionsIn(order)), work(work) {
    work.spend(graph.sweep());
    for (int position = 0; position < graph.size(); ++position) {
      waits.push_back(static_cast<int>(at(position).before.size()));
      if (waits.back() == 0)
        ready.insert(position);
    }
  }

  const Vertex &at(int position) const { return graph.vertices[order[position]]; }

  void advance() {
    ready.erase(prefix);
    for (int next : at(prefix++).after)
      if (--waits[positionOf[next]] == 0)
        ready.insert(positionOf[next]);
  }

  /// The first `most` positions whose vertices can precede the first one outside the prefix.
  std::vector<int> findExtras(size_t most) {
    std::priority_queue<int, std::vector<int>, std::greater<>> queue;
    for (int position : ready | std::views::drop(1) | std::views::take(most))
      queue.push(position);
    std::vector<int> extras;
    while (!queue.empty() && extras.size() < most &&
           at(queue.top()).segment == at(prefix).segment) {
      extras.push_back(queue.top());
      queue.pop();
      for (int next : at(extras.back()).after)
        if (--waits[positionOf[next]] == 0)
          queue.push(positionOf[next]);
    }
    for (int extra : extras) {
      work.spend(8 + std::ssize(at(extra).after));
      for (int next : at(extra).after)
        ++waits[positionOf[next]];
    }
    return extras;
  }

  /// The ideals that these extras make, those with near extras first. Stops at `most`.
  std::vector<Extension> combine(const std::vector<int> &extras, int64_t most) {
    using Set = std::bitset<kMostExtras>;
    std::vector<Set> sets(1);
    std::vector<Extension> list;
    for (size_t index = 0; index < extras.size() && std::ssize(list) < most; ++index) {
      Set needed;
      for (int previous : at(extras[index]).before)
        if (positionOf[previous] > prefix)
          needed.set(std::ranges::lower_bound(extras, positionOf[previous]) - extras.begin());
      int known = static_cast<int>(sets.size());
      work.spend(known);
      for (int parent = 0; parent < known && std::ssize(list) < most; ++parent)
        if ((sets[parent] & needed) == needed) {
          sets.push_back(Set(sets[parent]).set(index));
          list.push_back({parent, extras[index]});
        }
    }
    return list;
  }

private:
  const Hypergraph &graph;
  const Order &order;
  std::vector<int> positionOf, waits;
  std::set<int> ready;
  int prefix = 0;
  Work &work;
};

} // namespace

std::optional<Ideals> listAllIdeals(const Hypergraph &graph, const Pipeline &pipeline,
                                    const Order &order, double ceiling, int64_t most, Work &work) {
  // The weight before a cut is at most what the chunks there can take, and at least what the others
  // cannot.
  std::vector<double> capacities;
  capacities.reserve(pipeline.bins.size());
  double capacity = 0;
  for (const Bin &bin : pipeline.bins)
    capacities.push_back(capacity += graph.pace[bin.kind] * ceiling * (1 + kTolerance));
  capacities.pop_back();
  double slack = capacity - graph.totalWeight();
  auto canHoldCut = [&](double least, double heaviest) {
    auto next = std::ranges::lower_bound(capacities, least);
    return next != capacities.end() && (ceiling == kNever || *next - slack <= heaviest);
  };

  Ideals ideals(graph.size());
  Frontier frontier(graph, order, work);
  double weight = 0;
  for (int prefix = 0; prefix < graph.size(); ++prefix) {
    std::vector<int> extras = frontier.findExtras(kMostExtras + 1);
    if (extras.size() > kMostExtras || work.isSpent())
      return std::nullopt;
    double heaviest = weight;
    for (int extra : extras)
      heaviest += frontier.at(extra).weight;
    if (canHoldCut(weight, heaviest))
      ideals[prefix] = frontier.combine(extras, most + 1);
    most -= std::ssize(ideals[prefix]);
    if (most < 0)
      return std::nullopt;
    weight += frontier.at(prefix).weight;
    frontier.advance();
  }
  return ideals;
}

Ideals listIdealsNear(const Hypergraph &graph, const Order &order, std::span<const int> chunkOf,
                      int64_t most, Work &work) {
  std::vector<int> cuts;
  for (int position = 1; position < graph.size(); ++position)
    if (chunkOf[order[position]] != chunkOf[order[position - 1]])
      cuts.push_back(position);
  int64_t perCut = most / std::max<int64_t>(std::ssize(cuts), 1);
  int radius = 1 + static_cast<int>(std::sqrt(perCut) / 2);

  Ideals ideals(graph.size());
  Frontier frontier(graph, order, work);
  for (int prefix = 0; prefix < graph.size(); ++prefix, frontier.advance()) {
    auto cut = std::ranges::lower_bound(cuts, prefix - radius / 2);
    if (cut == cuts.end() || *cut > prefix + radius)
      continue;
    std::vector<int> extras = frontier.findExtras(std::min<size_t>(2 * radius, kMostExtras));
    ideals[prefix] = frontier.combine(extras, perCut / radius);
  }
  return ideals;
}

} // namespace gpipe::solver
