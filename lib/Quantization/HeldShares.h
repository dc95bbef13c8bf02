// A rank's share of a weight, in terms of the tensors that hold it quantised.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// A matrix's shape, or that of a stack's matrices one below another.
inline nn::Shape stackedShape(llvm::ArrayRef<int64_t> shape) {
  return {nn::product(shape.drop_back()), shape.back()};
}

class HeldShares {
public:
  /// Nothing unless the weight is a matrix, and its share is whole rows and whole groups.
  static std::optional<HeldShares> of(nn::WeightOp weight, nn::EncodingAttr encoding);

  /// For a tensor with an element for so many of the matrix's. Null if the rank has all of it.
  nn::HoldingAttr forPart(int64_t elements) const;

private:
  /// In rows or in columns of the matrix as it is held.
  struct Cut {
    nn::ShareAttr share;
    bool takesRows;
    /// Of the matrix that it cuts.
    int64_t columns;
  };

  std::array<int64_t, 2> whole{};
  llvm::SmallVector<Cut, 2> cuts;
};

} // namespace gpipe
