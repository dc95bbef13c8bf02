// Imports a loss that the user wrote, in the model or in an ONNX file of its own.

#pragma once

#include "Batching/SplitLoss.h"
#include "Frontend/ImportModel.h"

#include <set>

namespace gpipe {

/// Like `importOnnx`. A loss that sums over the batch becomes a micro-batch's share of it.
mlir::OwningOpRef<mlir::ModuleOp> importWithLoss(mlir::MLIRContext &context, const OnnxFile &file,
                                                 const Signature &signature, int64_t microBatchSize,
                                                 const TrainingSelection &selection,
                                                 int64_t microBatches, const GraphLoss &loss);

/// Adds the model `kLossModel` to an imported module. Each of its inputs that is an output or an
/// input of the module's model takes that one's shape; the others are arrays of the data, whose
/// dimensions may also come from `bindings` and `example`. Nothing in it trains. Throws `Error`.
void importLoss(mlir::ModuleOp module, const OnnxFile &file, DimensionBindings bindings,
                const ArrayFile *example, int64_t microBatches);

/// The symbols of the inputs' dimensions.
std::set<std::string> symbolsOf(const std::vector<ModelInput> &inputs);

} // namespace gpipe
