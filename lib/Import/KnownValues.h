// Computes tensors that follow from stored ones alone, where they are too large to have folded.

#pragma once

#include "Onnx/OnnxFile.h"
#include "nn/NN.h"
#include "nn/Numbers.h"

namespace gpipe {

class KnownValues {
public:
  using Elements = std::vector<nn::Number>;

  /// With `trains`, trained weights are not known, and without a `file` none is.
  KnownValues(const OnnxFile *file, bool trains) : file(file), trains(trains) {}

  /// In row-major order. Null unless `tensor` is made by the ops that fold, and is of a moderate
  /// size.
  const Elements *of(mlir::Value tensor, int depth = 0);

private:
  std::optional<Elements> compute(mlir::Operation *op, int depth);
  std::optional<Elements> read(nn::WeightOp weight) const;

  const OnnxFile *file;
  bool trains;
  llvm::DenseMap<mlir::Value, std::unique_ptr<Elements>> known;
};

} // namespace gpipe
