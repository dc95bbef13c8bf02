// The engines of the emulated cuDNN: one that takes what fused attention on a GPU would, and
// several for a convolution.
//
// Faults: `no-16-bit-convolution` leaves only float32 with engines, and `no-convolution-algorithm`
// no type.

#pragma once

#include "emulator/graphs/Graph.h"

namespace gpipe::emulator::graphs {

/// In the heuristics' order. Without any, it throws a `Rejection` that names the limit which the
/// graph breaks.
std::vector<Engine> enginesFor(const Graph &graph);

} // namespace gpipe::emulator::graphs
