// Walks an ONNX graph once, at one batch size.

#pragma once

#include "StoredTensors.h"

namespace gpipe {

/// Appends the model `@infer` to `module`. Its outputs have no batch axis yet. Throws `Error`.
nn::ModelOp importGraph(mlir::ModuleOp module, const OnnxFile &file, const StoredTensors &stored,
                        const Signature &signature, int64_t batch);

} // namespace gpipe
