// Writes an ONNX model whose weights are in memory only one at a time.

#pragma once

#include "formats/Safetensors.h"

#include <onnx/onnx_pb.h>

namespace gpipe {

/// `elements` are those of the initializers with their names, which have none in `model`. Returns
/// false, and writes nothing, if the file would be too large for Protobuf.
bool writeModel(OutputFile &file, onnx::ModelProto model, const std::vector<LazyArray> &elements);

} // namespace gpipe
