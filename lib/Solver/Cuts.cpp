#include "Solver/Cuts.h"

#include <algorithm>
#include <cmath>

namespace gpipe::solver {
namespace {

std::vector<std::pair<int, int>> findSpans(const Hypergraph &graph, const Order &order) {
  std::vector<std::pair<int, int>> spans(graph.nets.size(), {-1, -1});
  for (int position = 0; position < graph.size(); ++position)
    for (int net : graph.vertices[order[position]].nets)
      spans[net] = {spans[net].first < 0 ? position : spans[net].first, position};
  return spans;
}

} // namespace

int64_t Cuts::countCrossings(const Hypergraph &graph, const Order &order) {
  int64_t count = 0;
  for (auto [first, last] : findSpans(graph, order))
    count += last - first;
  return count;
}

Cuts::Cuts(const Hypergraph &graph, const Pipeline &pipeline, Order linear, const Ideals &ideals,
           Work &work)
    : graph(graph), kinds(pipeline.kinds), shortSpan(graph.size() / pipeline.size()),
      order(std::move(linear)), unitsAWeight(0x1p40 / std::max(graph.totalWeight(), 0x1p-40)),
      times(kinds), spans(findSpans(graph, order)) {
  indexOrder();
  size_t count = graph.size() + 1;
  for (const std::vector<Extension> &list : ideals)
    count += list.size();
  cuts.reserve(count);
  cuts.emplace_back();
  for (int prefix = 0; prefix < graph.size(); ++prefix) {
    size_t plain = cuts.size() - 1;
    if (!ideals.empty())
      for (Extension extension : ideals[prefix])
        cuts.push_back(extend(cuts[plain + extension.parent], extension.position));
    cuts.push_back(extend(cuts[plain], prefix));
  }
  if (!ideals.empty())
    std::ranges::stable_sort(cuts, {}, &Cut::weight);
  findEnvelopes();
  work.spend(graph.sweep() + 40 * std::ssize(cuts) + 2 * std::ssize(crossings));
}

void Cuts::indexOrder() {
  int vertices = graph.size();
  earliestBefore.assign(vertices + 1, 0);
  for (int position = 0; position < vertices; ++position) {
    earliestBefore[position + 1] = std::max(earliestBefore[position], at(position).earliest);
    if (at(position).pinnedRank >= 0)
      pinnedPositions.push_back(position);
  }
  latestFrom.assign(vertices + 1, std::numeric_limits<int>::max());
  moreScratch.resize(vertices);
  for (int position = vertices; position-- > 0;) {
    latestFrom[position] = std::min(latestFrom[position + 1], at(position).latest);
    int next = position + 1;
    while (next < vertices && at(next).scratch <= at(position).scratch)
      next = moreScratch[next];
    moreScratch[position] = next;
  }
}

Cuts::Cut Cuts::extend(const Cut &parent, int position) {
  const Vertex &vertex = at(position);
  Cut cut{.prefix = parent.prefix,
          .end = position + 1,
          .extras = extras.size(),
          .times = times.size(),
          .weight = parent.weight + 1 + static_cast<int64_t>(vertex.weight * unitsAWeight),
          .bytes = parent.bytes + vertex.bytes,
          .held = parent.held + vertex.held};
  for (size_t index = parent.extras; index < parent.extrasEnd; ++index)
    extras.push_back(extras[index]);
  if (position == parent.prefix)
    ++cut.prefix;
  else
    extras.push_back(position);
  cut.extrasEnd = extras.size();
  for (int kind = 0; kind < kinds; ++kind)
    times.push_back(times[parent.times + kind] + vertex.time[kind]);
  crossNets(parent, order[position], cut);
  return cut;
}

void Cuts::crossNets(const Cut &parent, int vertex, Cut &cut) {
  cut.shortFirst = graph.size();
  auto keep = [&](Crossing crossing) {
    crossings.push_back(crossing);
    double bytes = graph.nets[crossing.net].sentBytes;
    cut.sentBytes += bytes;
    auto [first, last] = spans[crossing.net];
    if (bytes == 0 || last - first > shortSpan)
      return;
    ++cut.shortNets;
    cut.shortBytes += bytes;
    cut.shortFirst = std::min(cut.shortFirst, first);
    cut.shortLast = std::max(cut.shortLast, last);
  };

  cut.crossings = crossings.size();
  size_t old = parent.crossings;
  for (int number : graph.vertices[vertex].nets) {
    while (old < parent.crossingsEnd && crossings[old].net < number)
      keep(crossings[old++]);
    bool wasCrossing = old < parent.crossingsEnd && crossings[old].net == number;
    Crossing crossing = wasCrossing ? crossings[old++] : Crossing{number, 0, false};
    const Net &net = graph.nets[number];
    crossing.isProducedBefore |= net.producer == vertex;
    if (++crossing.endsBefore < std::ssize(net.ends)) {
      keep(crossing);
      continue;
    }
    cut.bytes += net.bytes;
    for (int kind = 0; kind < kinds; ++kind)
      times[cut.times + kind] += net.timeOn(kind);
  }
  while (old < parent.crossingsEnd)
    keep(crossings[old++]);
  cut.crossingsEnd = crossings.size();
}

void Cuts::findEnvelopes() {
  for (const Cut &cut : cuts) {
    most.push_back({cut.end, cut.bytes, cut.held});
    least.push_back({cut.prefix, cut.bytes, cut.held});
    for (int kind = 0; kind < kinds; ++kind)
      mostTimes.push_back(times[cut.times + kind]);
  }
  leastTimes = mostTimes;
  for (size_t up = 1, down = cuts.size() - 2; up < cuts.size(); ++up, --down) {
    most[up] = {std::max(most[up].position, most[up - 1].position),
                std::max(most[up].bytes, most[up - 1].bytes),
                std::max(most[up].held, most[up - 1].held)};
    least[down] = {std::min(least[down].position, least[down + 1].position),
                   std::min(least[down].bytes, least[down + 1].bytes),
                   std::min(least[down].held, least[down + 1].held)};
  }
  for (size_t up = kinds, down = times.size() - kinds - 1; up < times.size(); ++up, --down) {
    mostTimes[up] = std::max(mostTimes[up], mostTimes[up - kinds]);
    leastTimes[down] = std::min(leastTimes[down], leastTimes[down + kinds]);
  }
}

std::span<const int> Cuts::extrasOf(const Cut &cut) const {
  return std::span(extras).subspan(cut.extras, cut.extrasEnd - cut.extras);
}

bool Cuts::isBefore(int position, const Cut &cut) const {
  return position < cut.prefix || std::ranges::binary_search(extrasOf(cut), position);
}

bool Cuts::contains(const Cut &outer, const Cut &inner) const {
  if (inner.end <= outer.prefix)
    return true;
  auto isInOuter = [&](int position) { return isBefore(position, outer); };
  return inner.prefix <= outer.prefix && inner.end <= outer.end &&
         std::ranges::all_of(extrasOf(inner), isInOuter);
}

bool Cuts::honoursPins(const Bin &bin, const Cut &from, const Cut &to) const {
  for (auto pinned = std::ranges::lower_bound(pinnedPositions, from.prefix);
       pinned != pinnedPositions.end() && *pinned < to.end; ++pinned)
    if (at(*pinned).pinnedRank != bin.rank && isBefore(*pinned, to) && !isBefore(*pinned, from))
      return false;
  return at(from.prefix).segment == at(to.end - 1).segment;
}

bool Cuts::scratchFits(const Cut &from, const Cut &to, double room) const {
  for (int position = from.prefix; position < to.end;) {
    if (at(position).scratch <= room)
      position = moreScratch[position];
    else if (isBefore(position, to) && !isBefore(position, from))
      return false;
    else
      ++position;
  }
  return true;
}

Cuts::Usage Cuts::usage(const Bin &bin, int from, int to) const {
  const Cut &first = cuts[from], &last = cuts[to];
  Usage usage{time(bin, from, to), 0, last.bytes - first.bytes};
  size_t entering = first.crossings;
  auto enterBelow = [&](int net) {
    for (; entering < first.crossingsEnd && crossings[entering].net < net; ++entering)
      usage.transferTime += bin.before.timeOf(graph.nets[crossings[entering].net].sentBytes);
  };
  for (size_t index = last.crossings; index < last.crossingsEnd; ++index) {
    const Crossing &leaving = crossings[index];
    const Net &net = graph.nets[leaving.net];
    enterBelow(leaving.net);
    double transfer = bin.after.timeOf(net.sentBytes);
    if (entering < first.crossingsEnd && crossings[entering].net == leaving.net) {
      const Crossing &earlier = crossings[entering++];
      if (earlier.endsBefore == leaving.endsBefore)
        continue; // It passes this chunk by.
      if (earlier.isProducedBefore)
        transfer = bin.before.timeOf(net.sentBytes);
      else if (leaving.isProducedBefore || net.producer < 0)
        transfer = std::max(transfer, bin.before.timeOf(net.sentBytes));
    }
    usage.transferTime += transfer;
    usage.time += net.timeOn(bin.kind);
    usage.bytes += net.bytes;
  }
  enterBelow(std::numeric_limits<int>::max());
  usage.bytes += (last.held - first.held) * bin.inFlight;
  return usage;
}

double Cuts::load(const Bin &bin, int from, int to) const {
  if (from == to)
    return bin.mayBeEmpty ? bin.otherLoad : kNever;
  const Cut &first = cuts[from], &last = cuts[to];
  if (from > to || time(bin, from, to) > bin.mostTime || !contains(last, first) ||
      !honoursPins(bin, first, last))
    return kNever;
  Usage used = usage(bin, from, to);
  double room = bin.memory - used.bytes;
  if (room < bin.otherScratch || !scratchFits(first, last, room))
    return kNever;
  return bin.otherLoad + used.time + used.transferTime;
}

double Cuts::leastLoad(const Bin &bin, int from, int to) const {
  const Cut &first = cuts[from], &last = cuts[to];
  double load = bin.otherLoad + time(bin, from, to);
  // Then the short nets of each cut have an end in the chunk, and none crosses both.
  if (first.shortLast < last.prefix && last.shortFirst >= first.end)
    load += first.shortNets * bin.before.latency + first.shortBytes * bin.before.timePerByte +
            last.shortNets * bin.after.latency + last.shortBytes * bin.after.timePerByte;
  return load;
}

bool Cuts::mightFit(const Bin &bin, int from, int to, double ceiling) const {
  double time = leastTimes[to * kinds + bin.kind] - mostTimes[from * kinds + bin.kind];
  const Envelope &first = most[from], &last = least[to];
  return bin.otherLoad + time <= ceiling && time <= bin.mostTime &&
         last.bytes - first.bytes + (last.held - first.held) * bin.inFlight <= bin.memory &&
         earliestBefore[last.position] <= bin.chunk && latestFrom[first.position] >= bin.chunk &&
         (last.position <= first.position ||
          at(first.position).segment == at(last.position - 1).segment);
}

std::vector<int> Cuts::chunksOf(std::span<const int> chain) const {
  std::vector<int> chunkOf(graph.size());
  for (int chunk = 0; chunk + 1 < std::ssize(chain); ++chunk) {
    const Cut &from = cuts[chain[chunk]], &to = cuts[chain[chunk + 1]];
    for (int position = from.prefix; position < to.end; ++position)
      if (isBefore(position, to) && !isBefore(position, from))
        chunkOf[order[position]] = chunk;
  }
  return chunkOf;
}

} // namespace gpipe::solver
