// NumPy's .npy format.

#pragma once

#include "formats/Array.h"

namespace gpipe {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Shares `bytes`, unless they are big-endian or in Fortran order.
Array parseNpy(const Bytes &bytes);

/// All that comes before the elements.
std::string npyHeader(const ArrayType &type);

} // namespace gpipe
