// Picks a strategy for each op of a model.

#pragma once

#include "Splitting/Strategy.h"

#include <map>

namespace gpipe {

/// How ranks store each weight that has been decided, by its name and its `nn::kHolding`.
using StoredWeights = llvm::DenseMap<std::pair<mlir::Attribute, mlir::Attribute>, Distribution>;

inline StoredWeights::key_type keyOf(nn::WeightOp weight) {
  return {weight.getNameAttr(), nn::kHolding.of(weight)};
}

/// Costs count elements and multiplications, not time. So equal degrees give equal strategies, and
/// equal results, on any devices.
class SplitSearch {
public:
  /// Adds the model's weights to `stored`, and keeps to those that it has.
  SplitSearch(nn::ModelOp model, const Provenance &provenance, RankAxis axis,
              StoredWeights &stored);

  /// For an op that is not made on demand.
  const Strategy &strategyOf(mlir::Operation *op) const { return chosen.at(op); }

  /// How a value that is made on demand is had in one distribution.
  struct Supply {
    /// Without one, it is resharded from `source`, in which its op makes it.
    std::optional<Strategy> strategy;
    Distribution source;
    double cost = 0;
    /// The elements of the weights behind it, and those of them that each rank needs.
    double weights = 0, needed = 0;
  };

  const Supply &supplyOf(mlir::Value value, Distribution wanted);

private:
  void findStrategies();
  void solve();
  /// Returns whether the readers of each weight agreed.
  bool storeWeights();
  Supply supplyOfSource(mlir::Value value, Distribution wanted) const;
  Supply supplyBy(mlir::Operation *op, const Strategy &strategy);
  double costOf(mlir::Operation *op, const Strategy &strategy);

  nn::ModelOp model;
  const Provenance &provenance;
  RankAxis axis;
  StoredWeights &stored;
  StrategyFinder finder;
  double largestWeight = 1;
  llvm::MapVector<mlir::Operation *, llvm::SmallVector<Strategy, 0>> strategies;
  /// Beside whole, those in which an op makes or takes each value.
  llvm::DenseMap<mlir::Value, llvm::SmallVector<Distribution, 0>> distributions;
  llvm::DenseMap<mlir::Operation *, Strategy> chosen;
  std::map<std::pair<const void *, Distribution>, Supply> supplies;
};

} // namespace gpipe
