#include "Solver/Pipeline.h"

#include <algorithm>

namespace gpipe::solver {

Pipeline::Pipeline(const PartitionProblem &problem)
    : ranks(static_cast<int>(problem.memory.size())) {
  const std::vector<Chunk> &chunks = problem.chunks;
  std::vector<Route> links;
  std::vector<size_t> linksBefore;
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    linksBefore.push_back(links.size());
    if (chunk + 1 < chunks.size() && chunks[chunk].rank != chunks[chunk + 1].rank)
      links.push_back({chunks[chunk].latency, chunks[chunk].timePerByte});
  }
  if (links.empty())
    links.emplace_back();

  best = worst = links.front();
  for (const Route &link : links) {
    best = {std::min(best.latency, link.latency), std::min(best.timePerByte, link.timePerByte)};
    worst = {std::max(worst.latency, link.latency), std::max(worst.timePerByte, link.timePerByte)};
  }

  std::vector<bool> seen(ranks);
  for (const Chunk &chunk : chunks) {
    // Nothing crosses the ends of the pipeline, so the nearest link stands in there.
    size_t next = linksBefore[bins.size()];
    bins.push_back({size(), chunk.rank, chunk.deviceKind, chunk.inFlight,
                    static_cast<double>(problem.memory[chunk.rank]), !problem.fillsEveryChunk,
                    links[next > 0 ? next - 1 : 0], links[std::min(next, links.size() - 1)]});
    kinds = std::max(kinds, chunk.deviceKind + 1);
    if (!seen[chunk.rank])
      firstBins.push_back(bins.back());
    seen[chunk.rank] = true;
  }
}

double Pipeline::chunkEmphasis() const {
  return static_cast<double>(bins.size()) / static_cast<double>(firstBins.size()) - 1;
}

} // namespace gpipe::solver
