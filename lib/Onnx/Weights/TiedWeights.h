// Finds weights that an exporter's folding left twice in a file, once transposed.

#pragma once

#include "Onnx/OnnxFile.h"

namespace gpipe {

struct TiedWeights {
  /// For each matrix that a MatMul reads, the initializer whose exact transpose it is.
  std::map<std::string, std::string> originals;
  /// Whether a matrix has the shape of a transposed embedding, and could not be read.
  bool areUnknown = false;
};

/// Whether all elements have the same bits, as a fresh model's scales and biases do.
bool holdsOneValue(const Array &array);

/// Reads a few elements of each candidate, and all only where those agree.
TiedWeights findTiedWeights(const OnnxFile &file);

} // namespace gpipe
