// Causal masks and windows that a file stores in full, as exporters fold them and modules keep
// them.

#pragma once

#include "formats/Array.h"
#include "nn/Builder.h"

namespace gpipe {

/// Square matrices that all have one value where `column - row` lies from `first` to `last`, and
/// another elsewhere.
struct StoredBand {
  static std::optional<StoredBand> find(const Array &array);

  /// The same tensor, from the positions, so that attention sees its structure.
  mlir::Value build(nn::Builder &b) const;

  std::vector<int64_t> shape;
  int64_t first, last;
  /// Scalars.
  Array inside, outside;
};

} // namespace gpipe
