// The backward pass of a loop is a loop the other way.

#pragma once

#include "nn/Loops.h"

namespace gpipe {

class LoopGradients {
public:
  explicit LoopGradients(mlir::Block &block);

  /// The loop that goes back over `loop`.
  nn::LoopAttr reverseOf(nn::LoopAttr loop) const;

  /// The sum over all steps of the gradient of a tensor that each of them reads.
  mlir::Value sumOverSteps(nn::Builder &b, mlir::Value gradient, nn::LoopAttr loop);

  /// Gives the backward pass each step's own forward values. It keeps those of carries and library
  /// calls, and computes the rest again.
  void restoreForwardValues();

  const nn::Loops forward;

private:
  mlir::Value stackOf(mlir::Value value);
  mlir::Value restore(nn::Builder &b, mlir::Value value);

  mlir::Block &block;
  int64_t firstUnused;
  llvm::DenseMap<mlir::Value, mlir::Value> stacks, restored;
};

} // namespace gpipe
