// Turns tensors as files store them into tensors as an arena holds them, and back.

#pragma once

#include "core/Holding.h"

namespace gpipe::runtime {

ArrayType typeInFiles(const gpipe_resident &resident);

inline bool isWeight(const gpipe_resident &resident) {
  return resident.role != GPIPE_CONSTANT && resident.role != GPIPE_OPTIMIZER_STATE &&
         resident.role != GPIPE_CACHE;
}

/// Throws unless the file has the tensor, in its shape.
void checkShape(const ArrayFile &file, const gpipe_resident &resident);

/// Calls `store` with pieces of the tensor that cover `held`, and their offsets. It reads and
/// converts about `slabBytes` at a time, and leaves none of the file resident.
void readResident(const ArrayFile &file, const gpipe_resident &resident, const Holding &held,
                  size_t slabBytes,
                  const std::function<void(size_t, std::span<const std::byte>)> &store);

Bytes inFileOrder(const gpipe_resident &resident, Bytes contents);

} // namespace gpipe::runtime
