#include "Plan/Footprint.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace gpipe {

static void addKernels(const KernelGraph &graph, Footprint &footprint) {
  std::vector<double> unitTimes(graph.units);
  for (const KernelGraph::Kernel &kernel : graph.kernels) {
    double us = kernel.time.front();
    if (kernel.kind == RunKind::Update) {
      footprint.updateUs += us;
      continue;
    }
    double travelUs = kernel.isCollective ? us : kernel.exchangeUs;
    footprint.collectiveUs += travelUs;
    (kernel.kind == RunKind::Forward ? footprint.forwardUs : footprint.backwardUs) += us - travelUs;
    if (kernel.unit >= 0)
      unitTimes[kernel.unit] += us;
    int64_t bytes = kernel.workspaceBytes;
    for (const std::vector<int> *buffers : {&kernel.inputs, &kernel.results})
      for (int buffer : *buffers)
        bytes += graph.buffers[buffer].role == KernelGraph::Buffer::Role::Value
                     ? graph.buffers[buffer].bytes
                     : 0;
    footprint.scratchBytes = std::max(footprint.scratchBytes, static_cast<double>(bytes));
  }
  footprint.heaviestUnitUs = std::ranges::max(unitTimes);
}

static void addBuffers(const KernelGraph &graph, Footprint &footprint) {
  using enum KernelGraph::Buffer::Role;
  // Entry `i` is what crosses from unit `i` to the next.
  std::vector<double> crossing(graph.units);
  for (int number = 0; number < std::ssize(graph.buffers); ++number) {
    const KernelGraph::Buffer &buffer = graph.buffers[number];
    auto isReadIn = [&](RunKind kind) {
      return std::ranges::any_of(buffer.readers,
                                 [&](int reader) { return graph.kernels[reader].kind == kind; });
    };
    auto bytes = static_cast<double>(buffer.bytes);
    if (buffer.role == Accumulator) {
      footprint.accumulatorBytes += bytes;
    } else if (buffer.role == Resident) {
      bool isUsed = isReadIn(RunKind::Forward) || isReadIn(RunKind::Backward);
      (isUsed ? footprint.weightBytes : footprint.stateBytes) += bytes;
      footprint.trainedBytes += isUsed && isReadIn(RunKind::Update) ? bytes : 0;
    } else if (int unit = graph.unitOf(number);
               unit >= 0 && graph.kernels[buffer.producer].kind == RunKind::Forward) {
      footprint.keptBytes += isReadIn(RunKind::Backward) ? bytes : 0;
      int last = unit;
      for (int reader : buffer.readers)
        last = std::max(last, graph.kernels[reader].unit);
      crossing[unit] += bytes;
      crossing[last] -= bytes;
    }
  }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
  footprint.cutBytes =
      std::ranges::min(std::span(crossing).subspan(graph.units / 4, std::max(graph.units / 2, 1)));
}

Footprint footprintOf(const KernelGraph &graph) {
  Footprint footprint;
  addKernels(graph, footprint);
  addBuffers(graph, footprint);
  return footprint;
}

} // namespace gpipe
