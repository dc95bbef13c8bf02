#include "core/Parking.h"

#include "formats/Pages.h"

#include <set>

namespace gpipe::runtime {
namespace {

struct Residents {
  std::vector<const gpipe_resident *> frozen, parked;
};

Residents divide(const gpipe_rank &tables) {
  std::set<std::string_view> trained;
  for (const gpipe_resident &resident : items(tables.residents))
    if (resident.role == GPIPE_TRAINED)
      trained.insert(resident.tensor.name);
  Residents residents;
  for (const gpipe_resident &resident : items(tables.residents)) {
    bool isFrozen = resident.role == GPIPE_FROZEN ||
                    (resident.role == GPIPE_ROUNDED && !trained.contains(resident.tensor.name));
    (isFrozen ? residents.frozen : residents.parked).push_back(&resident);
  }
  return residents;
}

} // namespace

uint64_t parkedBytes(const Rank &rank) {
  uint64_t size = 0;
  for (const gpipe_resident *resident : divide(rank.tables).parked)
    size += rank.holdingOf(*resident).size;
  return size;
}

void park(Rank &rank, Scratch &state) {
  uint64_t offset = 0;
  for (const gpipe_resident *resident : divide(rank.tables).parked) {
    Bytes contents = rank.fetch(*resident);
    state.writeAt(offset, contents.span);
    offset += contents.size();
  }
}

void unpark(Rank &rank, const Bytes &state, const ArrayFile &weights, size_t slabBytes) {
  auto [frozen, parked] = divide(rank.tables);
  uint64_t offset = 0;
  for (const gpipe_resident *resident : parked) {
    Holding held = rank.holdingOf(*resident);
    if (held.padding > 0)
      rank.clear(*resident);
    forEachSlab(state.slice(offset, held.size), [&, at = held.start](auto slab) mutable {
      rank.store(*resident, at, slab);
      at += slab.size();
    });
    offset += held.size;
  }
  for (const gpipe_resident *resident : frozen)
    rank.load(*resident, weights, slabBytes);
}

} // namespace gpipe::runtime
