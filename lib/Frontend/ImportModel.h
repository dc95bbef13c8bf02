// Turns an ONNX model into the `nn` dialect.

#pragma once

#include "Import/StoredTensors.h"
#include "Onnx/Signature.h"
#include "Support/Errors.h"
#include "formats/Error.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace gpipe {

/// Returns a module with the model `@infer`, at `microBatchSize` samples, and for training with
/// `@train`, and `@eval` if the model has its own loss. If the model mixes samples, the module says
/// where, in its `nn::kSampleMixer` attribute. Throws `Error`.
mlir::OwningOpRef<mlir::ModuleOp> importOnnx(mlir::MLIRContext &context, const OnnxFile &file,
                                             const Signature &signature, int64_t microBatchSize,
                                             const TrainingSelection &selection = {},
                                             int64_t microBatches = 1);

} // namespace gpipe
