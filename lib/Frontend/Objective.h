// What `--loss` and `--class-axis` ask of the importer and of the passes.

#pragma once

#include "Frontend/ImportModel.h"
#include "Support/Options.h"

namespace gpipe {

class Objective {
public:
  /// `example` may be null, and must outlive this.
  Objective(const CompileOptions &options, const ArrayFile *example);

  /// The `--dim` flags, but for those that only the loss's own file has a use for.
  DimensionBindings bindingsFor(const OnnxFile &model) const;
  /// The model's output that is the loss, or "".
  std::string ownOutput() const;
  /// Readies an imported module for `--nn-attach-loss`, and returns that pass's name for the loss.
  std::string prepare(mlir::ModuleOp module, int64_t microBatches) const;

private:
  int64_t findClassAxis(mlir::ModuleOp module) const;

  std::string loss;
  std::optional<int64_t> classAxis;
  DimensionBindings bindings;
  const ArrayFile *example;
  std::optional<OnnxFile> graph;
  /// In the example.
  std::optional<std::vector<int64_t>> labelsShape;
};

} // namespace gpipe
