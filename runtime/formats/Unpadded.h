// Data whose samples' tokens follow each other in one flat array, with offsets beside it.

#pragma once

#include "formats/Array.h"

namespace gpipe {

/// The name of the offsets that would cut this array into samples, or "" if the file has none. A
/// decoder's arrays and the labels take the decoder's, if there are such.
std::string offsetsFor(const ArrayFile &file, const std::string &array);

/// Throws unless the offsets are a list of integers. Reads no elements.
int64_t countSamples(const ArrayFile &file, const std::string &offsets);

} // namespace gpipe
