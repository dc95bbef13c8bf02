#include "core/Holding.h"

#include <algorithm>

namespace gpipe::runtime {
namespace {

/// The flat shard of what the other shares leave.
gpipe_share shareOfShard(const gpipe_resident &resident) {
  auto elements = static_cast<gpipe_int>(typeOf(resident.tensor).elementCount());
  for (const gpipe_share &share : items(resident.shares))
    elements = elements / share.size * share.count;
  return {1, elements, resident.shard_elements, 0, resident.shard_group};
}

bool isDividedOn(const gpipe_resident &resident, gpipe_axis axis) {
  auto spans = [&](gpipe_group group) { return std::ranges::count(axesOf(group), axis) > 0; };
  return (resident.shard_elements > 0 && spans(resident.shard_group)) ||
         std::ranges::any_of(items(resident.shares), spans, &gpipe_share::group);
}

/// Stages have the same part of a tensor unless this differs.
gpipe_int startOf(const gpipe_resident &resident) {
  return resident.shares.count > 0 ? resident.shares.items[0].first : 0;
}

} // namespace

Holding Holding::inMemory(const gpipe_resident &resident, const gpipe_mesh &mesh, int rank) {
  Holding holding;
  size_t bytes = resident.tensor.element_bytes;
  for (const gpipe_share &share : items(resident.shares))
    holding.add(share, bytes, positionIn(mesh, rank, share.group));
  if (resident.shard_elements == 0)
    return holding;
  gpipe_share shard = shareOfShard(resident);
  if (!resident.holds_shard)
    shard.count *= sizeOfGroup(mesh, shard.group);
  holding.add(shard, bytes, resident.holds_shard ? positionIn(mesh, rank, shard.group) : 0);
  return holding;
}

Holding Holding::upToDate(const gpipe_resident &resident, const gpipe_mesh &mesh, int rank) {
  gpipe_resident alone = resident;
  alone.holds_shard = 1;
  Holding holding = inMemory(alone, mesh, rank);
  if (resident.shard_elements > 0 && !resident.holds_shard)
    holding.base = holding.shares.back().first;
  return holding;
}

void Holding::add(const gpipe_share &share, size_t elementBytes, int position) {
  size_t unit = share.unit * elementBytes;
  gpipe_int first = share.first + position * share.count;
  shares.push_back({share.size * unit, first * unit,
                    std::clamp<gpipe_int>(share.size - first, 0, share.count) * unit,
                    share.count * unit});
}

size_t Holding::Share::placeOf(size_t offset) const {
  return offset / period * room + std::clamp(offset % period, first, first + size) - first;
}

size_t Holding::placeOf(size_t offset) const {
  for (const Share &share : shares)
    offset = share.placeOf(offset);
  return base + offset;
}

void Holding::scatter(std::span<const std::byte> own, size_t first,
                      std::span<std::byte> range) const {
  size_t start = placeOf(first);
  forEachStretch(first, first + range.size(), [&](size_t offset, size_t place, size_t size) {
    std::ranges::copy(own.subspan(place - start, size), range.subspan(offset - first).begin());
  });
}

void Holding::visitFrom(size_t level, size_t offset, size_t place, size_t size,
                        const Visit &visit) const {
  if (level == shares.size())
    return visit(offset, base + place, size);
  const Share &share = shares[level];
  for (size_t start = place / share.period * share.period; start < place + size;
       start += share.period) {
    size_t first = std::max(start + share.first, place);
    size_t end = std::min(start + share.first + share.size, place + size);
    if (first < end)
      visitFrom(level + 1, offset + first - place, share.placeOf(first), end - first, visit);
  }
}

Holders::Holders(const gpipe_pipeline &pipeline, gpipe_role role) : mesh(pipeline.mesh) {
  for (int stage = 0; stage < pipeline.ranks.count; ++stage)
    for (const gpipe_resident &resident : items(pipeline.ranks.items[stage].residents)) {
      if (resident.role != role)
        continue;
      std::vector<Holder> &known = stages[resident.tensor.name];
      if (known.empty())
        all.push_back(&resident);
      if (std::ranges::none_of(known,
                               [&](Holder x) { return startOf(*x.resident) == startOf(resident); }))
        known.push_back({rankAt(mesh, {stage}), &resident});
    }
}

std::vector<Holders::Holder> Holders::of(std::string_view name, int near) const {
  std::vector<Holder> holders = stages.at(name);
  for (gpipe_axis axis : kAxesOfStage) {
    std::vector<Holder> along;
    for (auto [rank, resident] : holders)
      for (int position = 0; position < mesh.size[axis]; ++position)
        if (isDividedOn(*resident, axis) || position == coordinateOf(mesh, near)[axis])
          along.push_back({rankAlong(mesh, rank, axis, position), resident});
    holders = std::move(along);
  }
  return holders;
}

} // namespace gpipe::runtime
