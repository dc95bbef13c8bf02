// Gives a model's inputs static shapes, and finds the batch among their axes.

#pragma once

#include "gpipe/Import/OnnxFile.h"

namespace gpipe {

using DimensionBindings = std::map<std::string, int64_t>;

/// Parses flags of the form `NAME=N`.
DimensionBindings parseDimensionBindings(const std::vector<std::string> &flags);

struct BoundInput {
  std::string name;
  /// The size of `batchAxis` is left for the importer to fill in.
  ArrayType type;
  std::optional<size_t> batchAxis;
};

struct Signature {
  std::vector<BoundInput> inputs;
  /// Set if no input has a symbolic batch: the one number of samples that the graph takes.
  std::optional<int64_t> fixedBatch;
  /// Set if the bindings gave a size to the batch's own symbol.
  std::optional<int64_t> boundBatch;
};

/// `bindings` come first, then the shapes in `example`, if there is one. Throws if a dimension
/// stays unbound or a binding names none.
Signature bindInputs(const std::vector<ModelInput> &inputs, const DimensionBindings &bindings,
                     const ArrayFile *example = nullptr);

} // namespace gpipe
