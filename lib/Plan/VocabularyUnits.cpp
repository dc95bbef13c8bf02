#include "Plan/VocabularyUnits.h"

#include <algorithm>
#include <optional>
#include <ranges>

namespace gpipe {

int UnitRole::chunkIn(VocabularyChunks chunks, int chunk) const {
  return std::array{chunks.lookup(part), chunks.ofBody(chunk), chunks.head(part),
                    chunks.loss()}[kind];
}

std::vector<UnitRole> rolesOfUnits(const KernelGraph &graph) {
  std::vector<UnitRole> roles(graph.units);
  if (!graph.splitsVocabulary)
    return roles;
  auto isForward = [](const KernelGraph::Kernel &kernel) {
    return kernel.kind == RunKind::Forward;
  };
  // By buffer. What is computed from the data alone has none.
  std::vector<std::optional<UnitRole>> sources(graph.buffers.size());
  std::vector<int> parts;
  parts.reserve(graph.buffers.size());
  for (const KernelGraph::Buffer &buffer : graph.buffers)
    parts.push_back(buffer.part);
  std::vector<bool> isFree(graph.units, true);
  for (const KernelGraph::Kernel &kernel : graph.kernels | std::views::filter(isForward)) {
    int part = -1;
    std::optional<UnitRole> role;
    auto follow = [&](UnitRole other) {
      bool joinsHeads =
          role && role->kind == UnitRole::Head && other.kind == UnitRole::Head && *role != other;
      role = joinsHeads ? UnitRole{UnitRole::Loss} : std::max(role.value_or(other), other);
    };
    for (int input : kernel.inputs) {
      part = std::max(part, parts[input]);
      if (sources[input])
        follow(sources[input]->kind == UnitRole::Lookup ? UnitRole{} : *sources[input]);
    }
    if (part >= 0)
      follow({role ? UnitRole::Head : UnitRole::Lookup, part});
    for (int result : kernel.results)
      if (kernel.unit < 0)
        parts[result] = part;
      else
        sources[result] = role;
    if (kernel.unit >= 0 && role) {
      roles[kernel.unit] = *role;
      isFree[kernel.unit] = false;
    }
  }
  // The others go with their first reader.
  for (const KernelGraph::Kernel &kernel :
       graph.kernels | std::views::reverse | std::views::filter(isForward)) {
    if (kernel.unit < 0 || !isFree[kernel.unit])
      continue;
    std::optional<UnitRole> first;
    for (int result : kernel.results)
      for (int reader : graph.buffers[result].readers)
        if (int unit = graph.kernels[reader].unit; unit >= 0 && unit != kernel.unit)
          first = std::min(first.value_or(roles[unit]), roles[unit]);
    roles[kernel.unit] = first.value_or(UnitRole{});
  }
  return roles;
}

void keepGradientsInOrder(KernelGraph &graph) {
  if (!graph.splitsVocabulary)
    return;
  std::vector<UnitRole> roles = rolesOfUnits(graph);
  auto isBackward = [](const KernelGraph::Kernel &kernel) {
    return kernel.kind == RunKind::Backward && kernel.unit >= 0;
  };
  auto placeOf = [&](int unit) { return std::pair(roles[unit], unit); };
  for (KernelGraph::Kernel &kernel : graph.kernels | std::views::filter(isBackward)) {
    std::optional<int> source;
    for (int input : kernel.inputs)
      if (int unit = graph.unitOf(input);
          unit >= 0 && isBackward(graph.kernels[graph.buffers[input].producer]))
        source = std::ranges::min(source.value_or(unit), unit, {}, placeOf);
    bool feedsBody = false;
    for (int result : kernel.results)
      for (int reader : graph.buffers[result].readers)
        feedsBody |= isBackward(graph.kernels[reader]) &&
                     roles[graph.kernels[reader].unit].kind != UnitRole::Lookup;
    if (source && (placeOf(*source) < placeOf(kernel.unit) ||
                   (feedsBody && roles[kernel.unit].kind == UnitRole::Lookup)))
      kernel.unit = *source;
  }
}

} // namespace gpipe
