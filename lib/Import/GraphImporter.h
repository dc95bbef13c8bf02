// Walks an ONNX graph once, at one batch size.

#pragma once

#include "Import/StoredTensors.h"
#include "Onnx/GpipeDomain.h"

namespace gpipe {

struct GraphSource {
  mlir::MLIRContext &context;
  const OnnxFile &file;
  const StoredTensors &stored;
  const Signature &signature;
  /// The output that is the loss, or "".
  std::string lossOutput;
};

/// Appends the model `@infer` to `module`. Its outputs have no batch axis yet, and it keeps its
/// idle arithmetic and its flat indices. Throws `Error`.
nn::ModelOp importGraph(mlir::ModuleOp module, const GraphSource &source, Purpose purpose,
                        int64_t batch);

} // namespace gpipe
