// Gives a model's inputs static shapes, and finds the batch among their axes.

#pragma once

#include "Onnx/OnnxFile.h"
#include "gpipe/contract.h"
#include "nn/NN.h"

namespace gpipe {

using DimensionBindings = std::map<std::string, int64_t>;

/// Parses flags of the form `NAME=N`.
DimensionBindings parseDimensionBindings(const std::vector<std::string> &flags);

struct BoundInput {
  std::string name;
  /// The size of `batchAxis` is left for the importer to fill in.
  ArrayType type;
  std::optional<size_t> batchAxis;
  /// What stands in for the input where the data lacks it, if anything does.
  std::optional<nn::Fallback> fallback;
};

/// An input that is not read from the data. `value` is broadcast to its shape.
struct FixedInput {
  BoundInput input;
  Array value;
};

struct Signature {
  std::vector<BoundInput> inputs;
  /// Set if no input has a symbolic batch: the one number of samples that the graph takes.
  std::optional<int64_t> fixedBatch;
  /// Set if the bindings gave a size to the batch's own symbol.
  std::optional<int64_t> boundBatch;

  std::vector<FixedInput> fixedInputs;
  /// Whether the model is a decoder whose past is left empty.
  bool hasEmptyCache = false;
  /// Globs for the outputs to keep. Without any, all are kept but the successor of an empty cache.
  std::vector<std::string> outputs;
  /// "mean", "cls" or "last", or empty.
  std::string pool;
  /// Whether a further model, `@generate`, is imported for one sample that has no padding.
  bool generates = false;
  /// As `--bound` has them.
  std::vector<std::string> bounds;
};

/// `bindings` come first, then the shapes in `example`, if there is one. `constants` are flags of
/// the form `NAME=VALUE` or `NAME=FILE.npy`. Throws if a dimension stays unbound or a flag names
/// nothing.
Signature bindInputs(const std::vector<ModelInput> &declared, const DimensionBindings &bindings,
                     const ArrayFile *example = nullptr,
                     const std::vector<std::string> &constants = {});

/// Fixes the decoder's mask and positions, as they are for a sample that fills its length.
Signature withoutPadding(Signature signature);

} // namespace gpipe
