// The formulas of the losses.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// One micro-batch's share of the loss's numerator and denominator.
struct LossTerms {
  mlir::Value sum, count;
  /// If the loss has classes, how much of the count the model predicts rightly.
  mlir::Value correct;
};

/// Builds a loss on one output of a model. Samples that pad a short batch add to neither term.
class LossBuilder {
public:
  using Value = mlir::Value;

  LossBuilder(nn::Builder &b, nn::ModelOp model, nn::OutputOp output);

  LossTerms crossEntropy(int64_t classAxis);
  /// Each token's label is that of the next.
  LossTerms nextTokenCrossEntropy(int64_t classAxis);
  LossTerms meanSquaredError();
  LossTerms binaryCrossEntropy();
  /// The output is the loss itself.
  LossTerms given();

private:
  /// Makes the classes the prediction's last axis, and returns labels that lack it.
  nn::InputOp classLabels(int64_t classAxis);
  LossTerms crossEntropyWith(Value labels);
  /// The first, if several tie.
  Value likeliestClass();
  Value labelsLikePrediction();
  /// `losses` must be zero for padding.
  LossTerms meanOverSamples(Value losses);
  Value countOf(Value flags);
  Value realSamples();
  /// Whether each element of `tensor` belongs to a sample that is not padding.
  Value isRealSample(Value tensor);
  Value withoutPadding(Value tensor) { return b.keepIf(isRealSample(tensor), tensor); }

  nn::Builder &b;
  Value prediction;
  mlir::IntegerAttr batchAxis;
  int64_t samples;
};

} // namespace gpipe
