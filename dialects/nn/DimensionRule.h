// How the axes of an op's operands and results relate. One rule for each op says where the batch
// goes, whether samples stay apart, and along which axes the op could be split.

#pragma once

#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/raw_ostream.h"

#include <optional>

namespace gpipe::nn {

/// For `RemapsAxes`.
inline constexpr int64_t kNewAxis = -1;

/// As in einsum, an op is a nest of loops, its factors, and each axis runs along some of them.
struct DimensionRule {
  enum class Kind : uint8_t {
    /// Each position is computed alone, from the same position of the operands that have it.
    Independent,
    /// The results lack it, and combine what each position gives.
    Contracted,
    /// A position may depend on any other, or on where it is.
    Indivisible
  };
  struct Factor {
    int64_t size;
    Kind kind;
  };
  /// Numbers of factors, the outermost first. Their sizes multiply to that of the axis.
  using Axis = llvm::SmallVector<int, 2>;
  using Tensor = llvm::SmallVector<Axis, 4>;

  llvm::SmallVector<Factor, 8> factors;
  llvm::SmallVector<Tensor, 3> operands, results;
  /// Whether each element keeps its row-major position. That holds for every reshape, even one
  /// whose axes have no factors in common.
  bool keepsPositions = false;

  /// The axis of the first result that is this axis of an operand: one and the same independent
  /// factor.
  std::optional<int64_t> axisInResult(unsigned operand, int64_t axis) const;
};

/// As in "[a b] [b c] -> [a c] a=2 b=3:contracted c=4".
llvm::raw_ostream &operator<<(llvm::raw_ostream &os, const DimensionRule &rule);

} // namespace gpipe::nn
