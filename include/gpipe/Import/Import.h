// Turns an ONNX model into the `nn` dialect.

#pragma once

#include "gpipe/Import/Signature.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace gpipe {

/// Globs over the names of stored tensors, which override the default choice of what trains.
struct TrainingSelection {
  std::vector<std::string> freeze, unfreeze;
};

/// Returns a module with one model, `@infer`, at `microBatchSize` samples. If the model mixes
/// samples, the module says where, in its `nn::kSampleMixer` attribute. Throws `Error`.
mlir::OwningOpRef<mlir::ModuleOp> importOnnx(mlir::MLIRContext &context, const OnnxFile &file,
                                             const Signature &signature, int64_t microBatchSize,
                                             const TrainingSelection &selection = {});

/// A Markdown table of the ONNX ops that import.
void printSupportedOps(llvm::raw_ostream &os);

} // namespace gpipe
