// Computes an operation graph, one operation at a time.

#pragma once

#include "emulator/graphs/Graph.h"

#include <map>

namespace gpipe::emulator::graphs {

bool isInterpreted(cudnnPointwiseMode_t mode);
bool isInterpreted(cudnnReduceTensorOp_t reduction);

/// `pointers` has each tensor that is not virtual, by its id. Computes in float32, and rounds each
/// result to its tensor's type.
void interpret(const Graph &graph, const Engine &engine, const std::map<int64_t, void *> &pointers);

} // namespace gpipe::emulator::graphs
