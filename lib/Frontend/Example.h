// What the compiler learns from the data of --example.

#pragma once

#include "Onnx/Signature.h"
#include "formats/Array.h"

namespace gpipe {

struct Example {
  explicit Example(const std::filesystem::path &path);

  /// The arrays' types, as if those with offsets were padded to their longest sample and had a
  /// mask. It has no elements.
  ArrayFile shapes;
  /// The real tokens of some of the samples, spread over the file. Empty if nothing says.
  std::vector<int64_t> lengths;
};

/// The positions of a sample, if the model takes tokens or a mask of them.
std::optional<int64_t> sequenceLengthOf(const Signature &signature);

} // namespace gpipe
