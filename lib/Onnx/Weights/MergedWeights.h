// Separates the weights that an exporter merged because they were equal.

#pragma once

#include <map>
#include <onnx/onnx_pb.h>
#include <string>

namespace gpipe {

/// Gives each a stored tensor of its own, and keeps the nodes' kinds and order, by which
/// checkpoints know their model. Returns the name of the tensor that each new one is a copy of.
std::map<std::string, std::string> separateMergedWeights(onnx::ModelProto &model);

} // namespace gpipe
