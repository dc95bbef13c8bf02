// The inputs that do not come from the data: those of `--constant`, and a decoder's empty past.

#pragma once

#include "Onnx/Signature.h"

namespace gpipe {

/// The inputs of a model, changed to what the flags and the conventions of decoders say.
struct PreparedInputs {
  PreparedInputs(std::vector<ModelInput> inputs, const DimensionBindings &bindings,
                 const ArrayFile *example, const std::vector<std::string> &constants);

  std::vector<ModelInput> inputs;
  /// By name.
  std::map<std::string, Array> values;
  std::map<std::string, std::optional<nn::Fallback>> fallbacks;
  bool hasEmptyCache = false;

private:
  void fixConstant(const std::string &flag);
  void prepareDecoder(const DimensionBindings &bindings, const ArrayFile *example);
  ModelInput *find(std::string_view name);
};

/// A scalar 1, and the vector 0, 1, 2, ...
Array oneOf(ElementType element);
Array positionsUpTo(int64_t length, ElementType element);

} // namespace gpipe
