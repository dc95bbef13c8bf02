#include "core/Residents.h"

#include "formats/Mapping.h"
#include "formats/Pages.h"

#include <algorithm>

namespace gpipe::runtime {

ArrayType typeInFiles(const gpipe_resident &resident) {
  ArrayType type = typeOf(resident.tensor);
  for (int axis = 0; axis < resident.permutation.count; ++axis)
    type.shape[resident.permutation.items[axis]] = resident.tensor.shape.items[axis];
  return type;
}

static Array inResidentType(const Array &stored, const ArrayFile &file,
                            const gpipe_resident &resident) try {
  ElementType element = typeOf(resident.tensor).element;
  if (resident.role != GPIPE_ROUNDED || stored.type.element == element)
    return convert(stored, element);
  // From float32, as the program will round it after each step.
  return roundFloats(convert(stored, {'f', 4}), element);
} catch (const Error &error) {
  throw Error("cannot use array ", quote(resident.tensor.name), " of ", quote(file.path().string()),
              ": ", error.what());
}

void checkShape(const ArrayFile &file, const gpipe_resident &resident) {
  ArrayType stored = file.typeOf(resident.tensor.name);
  ArrayType wanted = typeInFiles(resident);
  if (stored.shape != wanted.shape) {
    if (resident.role == GPIPE_ROUNDED)
      wanted.element = {'f', 4};
    throw Error("tensor ", quote(resident.tensor.name), " of ", quote(file.path().string()), " is ",
                stored.name(), ", and the program needs ", wanted.name());
  }
}

void readResident(const ArrayFile &file, const gpipe_resident &resident, const Holding &held,
                  size_t slabBytes,
                  const std::function<void(size_t, std::span<const std::byte>)> &store) {
  checkShape(file, resident);
  Array stored = file.get(resident.tensor.name);
  if (stored.bytes.size() == 0)
    return;

  // A slab is some rows of the file's first axis. In the arena, it has a piece for each position on
  // the axes that are moved before that one.
  std::span<const int64_t> permutation = items(resident.permutation);
  if (permutation.empty())
    stored.type.shape = {static_cast<int64_t>(stored.type.elementCount())};
  size_t rows = stored.type.shape[0], rowBytes = stored.bytes.size() / rows;
  size_t slabRows = std::max<size_t>(slabBytes / rowBytes, 1), pieces = 1;
  for (size_t axis = 0; axis < permutation.size() && permutation[axis] != 0; ++axis)
    pieces *= slabRows < rows ? stored.type.shape[permutation[axis]] : 1;

  for (size_t first = 0, count = 0; first < rows; first += count) {
    count = std::min(slabRows, rows - first);
    // With a permutation, a rank's part is spread over all the rows.
    if (size_t bytes = resident.tensor.element_bytes;
        permutation.empty() && held.placeOf(first * bytes) == held.placeOf((first + count) * bytes))
      continue;
    Array slab{stored.type, stored.bytes.slice(first * rowBytes, count * rowBytes)};
    slab.type.shape[0] = static_cast<int64_t>(count);
    Bytes ready = transpose(inResidentType(slab, file, resident), permutation).bytes;
    size_t pieceBytes = ready.size() / pieces;
    for (size_t piece = 0; piece < pieces; ++piece)
      store((piece * rows + first) * (pieceBytes / count),
            ready.span.subspan(piece * pieceBytes, pieceBytes));
    releasePages(slab.bytes);
  }
  checkUnchanged(stored.bytes);
}

Bytes inFileOrder(const gpipe_resident &resident, Bytes contents) {
  std::vector<int64_t> inverse(resident.permutation.count);
  for (int axis = 0; axis < resident.permutation.count; ++axis)
    inverse[resident.permutation.items[axis]] = axis;
  return transpose({typeOf(resident.tensor), std::move(contents)}, inverse).bytes;
}

} // namespace gpipe::runtime
