// What each value of a model is computed from.

#pragma once

#include "Splitting/Distribution.h"
#include "nn/Loops.h"

namespace gpipe {

class Provenance {
public:
  explicit Provenance(nn::ModelOp model);

  /// Whether its results can be made anew for each reader, in whichever way that wants them. They
  /// come from weights alone, or cheaply from the data alone, or are a custom gradient's formulas.
  bool isOnDemand(mlir::Operation *op) const { return onDemand.contains(op); }
  bool isOnDemand(mlir::Value value) const { return isOnDemand(value.getDefiningOp()); }
  bool followsWeights(mlir::Value value) const {
    return fromWeights.contains(value.getDefiningOp());
  }
  bool isInLoop(mlir::Operation *op) const { return loops.of(op) != nullptr; }

  /// Whether a split divides the packed rows of `value`. Each rank then has an equal share of the
  /// live ones, so they must be its outermost axis.
  bool dividesRows(mlir::Value value, Distribution split) const;
  bool allows(mlir::Value value, Distribution held, const RankAxis &axis) const;

  /// Whether the model is a step of generation, which often has too few rows to divide.
  const bool generates;

private:
  /// As `gpipe_packing` counts them.
  struct Rows {
    int64_t stride, sets;
  };

  void classify(mlir::Operation *op);
  std::optional<Rows> rowsOfResult(mlir::Operation *op, mlir::ArrayAttr packings) const;

  nn::Loops loops;
  llvm::DenseSet<mlir::Operation *> onDemand, fromWeights, fromData, formulas;
  llvm::DenseMap<mlir::Value, Rows> rows;
};

} // namespace gpipe
