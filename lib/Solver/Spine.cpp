#include "Solver/Spine.h"

#include <algorithm>

namespace gpipe::solver {

Spine::Spine(const Hypergraph &graph) : follows(graph.size(), -1) {
  // Of equally heavy paths, the longest says the most.
  std::vector<std::pair<double, int>> heaviest(graph.size());
  std::vector<int> previous(graph.size(), -1);
  for (int vertex = 0; vertex < graph.size(); ++vertex) {
    for (int other : graph.vertices[vertex].before)
      if (heaviest[other] > heaviest[vertex]) {
        heaviest[vertex] = heaviest[other];
        previous[vertex] = other;
      }
    heaviest[vertex].first += graph.vertices[vertex].weight;
    ++heaviest[vertex].second;
  }
  for (int vertex = static_cast<int>(std::ranges::max_element(heaviest) - heaviest.begin());
       vertex >= 0; vertex = previous[vertex])
    path.push_back(vertex);
  std::ranges::reverse(path);

  precedes.assign(graph.size(), size());
  for (int step = 0; step < size(); ++step)
    follows[path[step]] = precedes[path[step]] = step;
  for (int vertex = 0; vertex < graph.size(); ++vertex)
    for (int other : graph.vertices[vertex].before)
      follows[vertex] = std::max(follows[vertex], follows[other]);
  for (int vertex = graph.size(); vertex-- > 0;)
    for (int other : graph.vertices[vertex].after)
      precedes[vertex] = std::min(precedes[vertex], precedes[other]);
}

} // namespace gpipe::solver
