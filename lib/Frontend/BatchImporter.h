// Imports a graph at the size of a micro-batch, so that its pieces give the whole batch's answer.

#pragma once

#include "Frontend/LossGraph.h"
#include "Import/GraphImporter.h"

namespace gpipe {

struct BatchedImport {
  /// It has one model, `@infer`, in which dropout and batch normalisation know where their samples
  /// are.
  mlir::OwningOpRef<mlir::ModuleOp> module;
  /// Where the samples affect each other, as `nn::kSampleMixer` has it, or "".
  std::string mixer;
  std::vector<std::string> notes;

  nn::ModelOp model() const { return *module.get().getOps<nn::ModelOp>().begin(); }
};

/// A step has `pieces` micro-batches of `size` samples. Without `trains`, their modes are lowered.
/// Throws `Error`.
BatchedImport importBatched(const GraphSource &source, Purpose purpose, const GraphLoss &loss,
                            bool trains, int64_t size, int64_t pieces);

} // namespace gpipe
