// A program holds a published matrix in parts of its own, while a stored file may have the model's
// tensors for it. The program's weights have those tensors' checksums, to tell that they are the
// same.

#pragma once

#include "formats/Array.h"
#include "formats/Checksum.h"

#include <cstring>

namespace gpipe {

/// Follows the name of such a tensor.
inline constexpr const char *kSourceChecksum = ".checksum";
inline const ArrayType kSourceChecksumType{{'u', sizeof(uint32_t)}, {}};

/// It does not depend on the width of the type.
inline Bytes sourceChecksumOf(const Array &array) {
  uint32_t sum = checksumOf(convert(array, {array.type.element.isFloat() ? 'f' : 'i', 4}).bytes);
  return Bytes::make(sizeof sum, [&](std::byte *to) { std::memcpy(to, &sum, sizeof sum); });
}

} // namespace gpipe
