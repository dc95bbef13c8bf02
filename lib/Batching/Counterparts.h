// Compares two imports of a model at different batch sizes, to find what depends on that size.

#pragma once

#include "Batching/BatchStrides.h"
#include "Import/KnownValues.h"

#include "llvm/ADT/MapVector.h"

namespace gpipe {

/// A constant operand that is a power of the batch's size times a number, as a mean's divisor is.
struct SizeFactor {
  mlir::OpOperand *use;
  double value, power;
};

struct Counterparts {
  /// `strides` are those of `probe`.
  Counterparts(nn::ModelOp probe, nn::ModelOp model, const BatchStrides &strides,
               KnownValues &known);

  /// Whether both found the same powers in the same places.
  bool hasFactorsOf(const Counterparts &other) const;

  /// From the probe's ops to the model's, without views and constants.
  llvm::DenseMap<mlir::Operation *, mlir::Operation *> ops;
  /// From the probe's operands to the model's.
  llvm::MapVector<mlir::OpOperand *, SizeFactor> factors;
  /// An op of the probe that depends on the size in another way, or null.
  mlir::Operation *mismatch = nullptr;
};

} // namespace gpipe
