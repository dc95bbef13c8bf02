// The ways in which ranks can share the work of one op.

#pragma once

#include "Splitting/Provenance.h"

namespace gpipe {

struct Strategy {
  enum class Method : uint8_t {
    /// Each rank applies the op to what it has.
    Local,
    /// Attention, with its keys whole and its queries split by head.
    WholeKeys,
    /// A window along a split axis, which needs the edges of the neighbours' parts.
    Halo,
    /// A lookup in a table whose entries are split.
    Entries,
    /// A normalisation, a cross-entropy or an extreme over a split row.
    Rows
  };

  /// All whole.
  explicit Strategy(mlir::Operation *op) : operands(op->getNumOperands()) {}
  bool operator==(const Strategy &) const = default;

  /// One of the splits, or whole if it has none.
  Distribution anySplit() const;

  llvm::SmallVector<Distribution, 3> operands;
  /// Of the first result. Nothing reads the others before autodiff.
  Distribution result;
  Method method = Method::Local;
};

/// An operand's number, or this for the first result.
inline constexpr int kResultSlot = -1;

/// Splits the op along the factor of its dimension rule that `split` of a slot lies in. Slices,
/// pads and concatenations may also move whole periods of the split.
std::optional<Strategy> followRule(mlir::Operation *op, int slot, Distribution split);

/// Repeats `op` on parts of its operands, for a strategy by `followRule` and `count` positions.
mlir::Operation *cloneOnParts(mlir::OpBuilder &builder, mlir::Operation *op,
                              const Strategy &strategy, mlir::ValueRange operands, int64_t count);

class StrategyFinder {
public:
  StrategyFinder(nn::ModelOp model, const Provenance &provenance, RankAxis axis)
      : model(model), provenance(provenance), axis(axis) {}

  /// Those in which a slot is held in this way, which is not whole.
  llvm::SmallVector<Strategy, 1> with(mlir::Operation *op, int slot, Distribution held) const;

  /// The one that gives no rank less work.
  static Strategy unsplit(mlir::Operation *op);

private:
  std::optional<Strategy> ofPartialSums(mlir::Operation *op, int slot) const;
  llvm::SmallVector<Strategy, 1> ofSplit(mlir::Operation *op, int slot, Distribution split) const;
  std::optional<Strategy> acrossRanks(mlir::Operation *op, int slot, Distribution split) const;

  nn::ModelOp model;
  const Provenance &provenance;
  RankAxis axis;
};

} // namespace gpipe
