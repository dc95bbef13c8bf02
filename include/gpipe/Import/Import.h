// Turns an ONNX model into the `nn` dialect.

#pragma once

#include "formats/Error.h"
#include "gpipe/Import/Signature.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace gpipe {

/// Globs over the names of stored tensors, which override the default choice of what trains.
struct TrainingSelection {
  std::vector<std::string> freeze, unfreeze;
  /// Whether a loss will be attached.
  bool trains = false;
  /// Whether adapters will be added, which may adapt the parameters that a module had frozen.
  bool adapts = false;
};

/// The graph has a fixed batch, and cannot be given the size that was asked for.
class FixedBatchError : public Error {
public:
  using Error::Error;
};

/// Returns a module with the model `@infer`, at `microBatchSize` samples, and for training with
/// `@train`, and `@eval` if the model has its own loss. If the model mixes samples, the module says
/// where, in its `nn::kSampleMixer` attribute. Throws `Error`.
mlir::OwningOpRef<mlir::ModuleOp> importOnnx(mlir::MLIRContext &context, const OnnxFile &file,
                                             const Signature &signature, int64_t microBatchSize,
                                             const TrainingSelection &selection = {},
                                             int64_t microBatches = 1);

/// A Markdown table of the ONNX ops that import.
void printSupportedOps(llvm::raw_ostream &os);

} // namespace gpipe
