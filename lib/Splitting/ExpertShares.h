// Gives a rank of the expert group its part of the experts' weights, and of their gradients.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// The greatest common divisor of the layers' numbers of experts, or 0 if ranks cannot share them.
int64_t countExperts(mlir::ModuleOp module);

/// All methods throw `Error` for experts that cannot be shared.
class ExpertShares {
public:
  explicit ExpertShares(int64_t ranks) : ranks(ranks) {}

  /// Of a stack of matrices.
  mlir::Value of(mlir::Value stack);
  void noteGradient(mlir::Value whole, mlir::Value share) { shares[whole] = share; }

  /// Once every reader has its share, has the updates follow, and erases the whole weights.
  void finish(mlir::Block &block);

private:
  struct Weight {
    nn::WeightOp whole;
    int64_t stride, experts;
  };

  /// `stride` is as in `BatchStrides`, for the `experts`.
  mlir::Value of(mlir::Value value, int64_t stride, int64_t experts);

  int64_t ranks;
  llvm::DenseMap<mlir::Value, mlir::Value> shares;
  std::vector<Weight> weights;
  /// Of the weight whose gradient is being followed.
  nn::HoldingAttr holding;
};

} // namespace gpipe
