#include "data/PackedBatch.h"

#include <charconv>
#include <cstring>
#include <numeric>
#include <queue>

namespace gpipe::runtime {
namespace {

/// Calls `visit` with each token's row, slot and position. Returns how many there are.
template <typename Visit>
gpipe_int forEachToken(const std::vector<Positions> &slots, Visit visit) {
  gpipe_int row = 0;
  for (gpipe_int slot = 0; slot < std::ssize(slots); ++slot)
    for (gpipe_int index = 0; index < slots[slot].count(); ++index)
      visit(row++, slot, slots[slot][index]);
  return row;
}

void writeSpans(const std::vector<Positions> &slots, gpipe_int extent, gpipe_int length,
                gpipe_span *spans) {
  gpipe_int row = 0;
  for (const Positions &own : slots) {
    gpipe_int first = std::clamp<gpipe_int>(own.first, 0, length),
              end = std::clamp(own.end, first, length);
    *spans++ = {static_cast<int>(row + std::clamp<gpipe_int>(first - own.first, 0, own.count())),
                static_cast<int>(first), static_cast<int>(end - first)};
    row += own.count();
  }
  *spans = {static_cast<int>(extent), 0, 0};
}

} // namespace

PackedBatch::PackedBatch(const gpipe_pipeline &pipeline, std::vector<Sample> given)
    : pipeline(pipeline), samples(std::move(given)),
      order(pipeline.micro_batch_size * pipeline.micro_batches * replicasOf(pipeline)) {
  size_t real = samples.size();
  samples.resize(order.size(), Sample(pipeline.packings.count));
  std::iota(order.begin(), order.end(), 0);
  if (pipeline.deals_samples)
    deal(real);
}

/// Gives the micro-batches about as many rows each, which keeps a pipeline and its replicas busy.
/// A loop takes as long as its longest sample, so there the samples that are alike stay together.
void PackedBatch::deal(size_t real) {
  std::vector<gpipe_int> costs;
  costs.reserve(samples.size());
  for (const Sample &sample : samples)
    costs.push_back(std::transform_reduce(sample.begin(), sample.end(), gpipe_int{0}, std::plus(),
                                          std::mem_fn(&Positions::count)));
  if (std::cmp_equal(std::ranges::count(costs, costs.front()), real))
    return;
  std::vector<int64_t> longestFirst = order;
  std::ranges::stable_sort(longestFirst, std::greater(),
                           [&](int64_t sample) { return costs[sample]; });

  gpipe_int size = pipeline.micro_batch_size, replicas = replicasOf(pipeline),
            groups = std::ssize(order) / size;
  if (std::ranges::any_of(items(pipeline.packings), &gpipe_packing::has_steps)) {
    for (gpipe_int group = 0; group < groups; ++group)
      std::copy_n(&longestFirst[group * size], size,
                  &order[(group % replicas * pipeline.micro_batches + group / replicas) * size]);
    return;
  }
  // The rows of each micro-batch with room, its number through the replicas first, and its samples.
  using Load = std::array<gpipe_int, 3>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (gpipe_int group = 0; group < groups; ++group)
    lightest.push({0, group, 0});
  for (int64_t sample : longestFirst) {
    auto [rows, group, filled] = lightest.top();
    lightest.pop();
    order[(group % replicas * pipeline.micro_batches + group / replicas) * size + filled] = sample;
    if (filled + 1 < size)
      lightest.push({rows + costs[sample], group, filled + 1});
  }
}

PackedBatch::Rows PackedBatch::rowsOf(int number, int microBatch) const {
  const gpipe_packing &packing = pipeline.packings.items[number];
  Rows rows{};
  gpipe_int live = 0;
  for (int64_t slot = 0; slot < pipeline.micro_batch_size; ++slot)
    live += rows.slots.emplace_back(samples[sampleIn(microBatch, slot)][number]).count();
  // The compiler asks for this where some routines run over all rows, even those of a short batch.
  if (packing.needs.count == 0 && packing.keys.count == 0)
    live = packing.capacity;
  rows.extent = packing.ranks * extentFor((live + packing.ranks - 1) / packing.ranks,
                                          packing.capacity / packing.ranks);
  if (rows.extent == packing.capacity) // It costs no more, and routines may count on it.
    std::ranges::fill(rows.slots, allPositions(packing));
  return rows;
}

Extents PackedBatch::extentsOf(int microBatch) const {
  Extents extents(rowsExtent(pipeline.packings.count));
  bool isFull = true;
  for (int number = 0; number < pipeline.packings.count; ++number) {
    const gpipe_packing &packing = pipeline.packings.items[number];
    Rows rows = rowsOf(number, microBatch);
    extents[rowsExtent(number)] = rows.extent / packing.ranks;
    extents[stepsExtent(number)] =
        extentFor(std::ranges::max(rows.slots, {}, &Positions::end).end, packing.length);
    isFull &= rows.extent == packing.capacity;
  }
  return isFull ? Extents() : extents;
}

void PackedBatch::read(const gpipe_port &port, int microBatch, std::byte *tensor) const {
  std::string_view name = port.tensor.name, kind = name.substr(0, name.find('/') + 1);
  int number = 0;
  const char *rest = std::from_chars(name.begin() + kind.size(), name.end(), number).ptr;
  const gpipe_packing &packing = pipeline.packings.items[number];
  auto [slots, extent] = rowsOf(number, microBatch);
  if (kind == names::kSpans) {
    gpipe_int length = 0;
    std::from_chars(rest + 1, name.end(), length);
    return writeSpans(slots, extent, length, reinterpret_cast<gpipe_span *>(tensor));
  }

  auto *entries = reinterpret_cast<int64_t *>(tensor);
  if (kind == names::kRows) {
    // Not the same row for all, since a GPU adds up the gradients of one row in turn.
    for (gpipe_int token = 0; token < pipeline.micro_batch_size * packing.length; ++token)
      entries[token] = token % extent;
    forEachToken(slots, [&](gpipe_int row, gpipe_int slot, gpipe_int position) {
      if (position >= 0 && position < packing.length)
        entries[slot * packing.length + position] = row;
    });
    return;
  }
  bool ofSamples = kind == names::kRowSamples;
  entries[0] = 0;
  gpipe_int live = forEachToken(slots, [&](gpipe_int row, gpipe_int slot, gpipe_int position) {
    entries[row] = ofSamples ? slot : position;
  });
  for (gpipe_int row = live = std::max<gpipe_int>(live, 1); row < packing.capacity; ++row)
    entries[row] = entries[row - live];
}

} // namespace gpipe::runtime
