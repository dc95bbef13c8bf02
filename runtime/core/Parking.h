// Keeps what a rank holds in a scratch file, while its device does other work.

#pragma once

#include "core/Rank.h"
#include "formats/Scratch.h"

namespace gpipe::runtime {

/// All of the rank's residents but the frozen weights.
uint64_t parkedBytes(const Rank &rank);
void park(Rank &rank, Scratch &state);

/// Fills a new rank with what `park` wrote, and then with the frozen weights from `weights`.
void unpark(Rank &rank, const Bytes &state, const ArrayFile &weights, size_t slabBytes);

} // namespace gpipe::runtime
