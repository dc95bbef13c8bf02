// Finds the logits of a model that ends in probabilities, so that a loss does not squash them
// twice.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

enum class Squashing : uint8_t { None, Sigmoid, Softmax };

/// The function that all of `tensor` comes from, through views and concatenations.
Squashing squashingOf(mlir::Value tensor);

/// Whether each line of `tensor` along `axis` is a whole row of a softmax.
bool isSoftmaxAlong(mlir::Value tensor, int64_t axis);

/// `tensor` as it was before it was squashed, or itself if it never was.
mlir::Value logitsOf(nn::Builder &b, mlir::Value tensor);

} // namespace gpipe
