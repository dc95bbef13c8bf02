// Where each sample lies in the arrays that are not padded.

#pragma once

#include "data/Column.h"

namespace gpipe::runtime {

/// The tokens of some samples.
struct TokenRange {
  int64_t first, count;
};

TokenRange tokensOf(Column &offsets, int64_t firstSample, int64_t samples = 1);
int64_t sampleOfToken(Column &offsets, int64_t token);

/// Throws unless the offsets rise from 0 to the end of `array`, by at most `longest` a sample.
void checkOffsets(Column &offsets, const Column &array, int64_t longest);

} // namespace gpipe::runtime
