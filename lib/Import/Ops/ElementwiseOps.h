// The activations that recurrent layers also apply.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// At a bound itself the gradient passes, as in PyTorch's `clamp`. Either bound may be null.
mlir::Value clamp(nn::Builder &b, mlir::Value x, mlir::Value low, mlir::Value high);
mlir::Value hardSigmoid(nn::Builder &b, mlir::Value x, double slope, double offset);
mlir::Value softplus(nn::Builder &b, mlir::Value x);
mlir::Value elu(nn::Builder &b, mlir::Value x, double alpha);
mlir::Value leakyRelu(nn::Builder &b, mlir::Value x, mlir::Value slope);

} // namespace gpipe
