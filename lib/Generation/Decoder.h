// Finds a decoder's tokens and logits in a model of one sample, and what follows from which input.

#pragma once

#include "nn/NN.h"

namespace gpipe {

class Decoder {
public:
  /// Erases the other outputs. Throws Error if the model does not map tokens to logits.
  explicit Decoder(nn::ModelOp model);

  bool followsTokens(mlir::Value value) const { return fromTokens.contains(value); }
  /// One of the other inputs that a value follows from, or null.
  nn::InputOp otherInputOf(mlir::Value value) const { return fromOthers.lookup(value); }

  nn::InputOp tokens;
  nn::OutputOp logits;
  /// The positions of the sample.
  int64_t length = 0;

private:
  void findLogits(nn::ModelOp model);

  llvm::DenseSet<mlir::Value> fromTokens;
  llvm::DenseMap<mlir::Value, nn::InputOp> fromOthers;
};

} // namespace gpipe
