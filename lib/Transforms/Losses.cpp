#include "Transforms/Losses.h"

#include "Transforms/Probabilities.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

constexpr double kIgnoredLabel = -100;

LossBuilder::LossBuilder(nn::Builder &b, ModelOp model, OutputOp output)
    : b(b), prediction(output.getValue()), batchAxis(output.getBatchAxisAttr()),
      samples(batchAxis ? static_cast<int64_t>(model.getMicroBatchSize()) : 1) {}

LossTerms LossBuilder::crossEntropy(int64_t classAxis) {
  return crossEntropyWith(classLabels(classAxis));
}

LossTerms LossBuilder::nextTokenCrossEntropy(int64_t classAxis) {
  InputOp labels = classLabels(classAxis);
  labels.setFallback(Fallback::Tokens);
  int64_t axis = rankOf(labels) - 1;
  if (batchAxis && batchAxis.getInt() == axis)
    --axis;
  // The labels move, so that the logits stay where they are. The last token predicts nothing.
  int64_t last = shapeOf(labels)[axis] - 1;
  Value next = b.pad(b.slice(labels, axis, 1, last), axis, 0, 1);
  Value position = b.positions(shapeOf(labels), axis, elementOf(labels));
  Value hasNext = b.compare(Predicate::Lt, position, static_cast<double>(last));
  return crossEntropyWith(b.select(hasNext, next, b.fullLike(next, kIgnoredLabel)));
}

LossTerms LossBuilder::meanSquaredError() {
  Value error = withoutPadding(b.sub(prediction, labelsLikePrediction()));
  return meanOverSamples(b.mul(error, error));
}

LossTerms LossBuilder::binaryCrossEntropy() {
  // No exponential can overflow, and the tie of `max` makes the gradient right at 0 too.
  Value x = squashingOf(prediction) == Squashing::Sigmoid ? logitsOf(b, prediction) : prediction;
  Value labels = labelsLikePrediction();
  Value positive = b.binary(BinaryKind::Max, x, b.fullLike(x, 0));
  Value linear = b.sub(positive, b.mul(x, labels));
  Value odds = b.unary(UnaryKind::Exp, b.unary(UnaryKind::Neg, b.unary(UnaryKind::Abs, x)));
  LossTerms terms =
      meanOverSamples(withoutPadding(b.add(linear, b.unary(UnaryKind::Log, b.add(odds, 1)))));
  Value isYes = b.cast(b.compare(Predicate::Gt, labels, 0.5), elementOf(x));
  Value isRight = b.select(b.compare(Predicate::Gt, x, 0), isYes, b.sub(1, isYes));
  terms.correct = meanOverSamples(withoutPadding(isRight)).sum;
  return terms;
}

LossTerms LossBuilder::given() {
  Operation *quotient = viewedTensor(prediction).getDefiningOp();
  if (!nn::kBatchQuotient.isOn(quotient))
    return meanOverSamples(withoutPadding(prediction));
  return {quotient->getOperand(0), quotient->getOperand(1)};
}

InputOp LossBuilder::classLabels(int64_t classAxis) {
  if (isSoftmaxAlong(prediction, classAxis))
    prediction = logitsOf(b, prediction);
  prediction = b.moveAxis(prediction, classAxis, rankOf(prediction) - 1);
  if (batchAxis && batchAxis.getInt() > classAxis)
    batchAxis = b.builder.getI64IntegerAttr(batchAxis.getInt() - 1);
  ArrayRef<int64_t> shape = shapeOf(prediction);
  return b.create<InputOp>(RankedTensorType::get(shape.drop_back(), b.builder.getI64Type()),
                           InputSource::Data, names::kLabels, batchAxis,
                           b.builder.getI64IntegerAttr(shape.back()));
}

LossTerms LossBuilder::crossEntropyWith(Value labels) {
  Value ignored = b.fullLike(labels, kIgnoredLabel);
  labels = b.select(isRealSample(labels), labels, ignored);
  Shape perRow(shapeOf(labels));
  perRow.push_back(1);
  labels = b.reshape(labels, perRow);
  Type rowType = typeOf(prediction).clone(perRow);
  Value sum = b.sumAll(b.create<CrossEntropyOp>(rowType, rowType, prediction, labels).getLoss());
  Value hasLabel = b.compare(Predicate::Ge, labels, 0), count = countOf(hasLabel);
  Value isRight = b.cast(b.compare(Predicate::Eq, likeliestClass(), labels), elementOf(prediction));
  return {sum, count, b.sumAll(b.keepIf(hasLabel, isRight))};
}

Value LossBuilder::likeliestClass() {
  ArrayRef<int64_t> shape = shapeOf(prediction);
  Value classes = b.positions(shape, rankOf(prediction) - 1, b.builder.getI64Type());
  Value isBest = b.compare(Predicate::Eq, prediction, b.reduceRows(Reduction::Max, prediction));
  Value none = b.fullLike(classes, static_cast<double>(shape.back()));
  return b.reduceRows(Reduction::Min, b.select(isBest, classes, none));
}

Value LossBuilder::labelsLikePrediction() {
  return b.make<InputOp>(typeOf(prediction), InputSource::Data, names::kLabels, batchAxis,
                         IntegerAttr());
}

LossTerms LossBuilder::meanOverSamples(Value losses) {
  // Rows first, since one sum over everything would run on a single thread.
  Value sum = b.sumAll(rankOf(losses) > 0 ? b.reduceRows(Reduction::Sum, losses) : losses);
  double perSample = static_cast<double>(sizeOf(losses)) / static_cast<double>(samples);
  sum = b.mul(sum, 1 / perSample);
  return {sum, countOf(realSamples())};
}

Value LossBuilder::countOf(Value flags) { return b.sumAll(b.cast(flags, elementOf(prediction))); }

Value LossBuilder::realSamples() {
  if (!batchAxis)
    return b.full({1}, b.builder.getI1Type(), 1);
  Value weights = b.make<InputOp>(typeOf(prediction).clone({samples}), InputSource::SampleWeights,
                                  "", b.builder.getI64IntegerAttr(0), IntegerAttr());
  return b.compare(Predicate::Gt, weights, 0);
}

Value LossBuilder::isRealSample(Value tensor) {
  Shape shape(rankOf(tensor), 1);
  if (!batchAxis)
    return b.reshape(realSamples(), shape);
  int64_t length = shapeOf(tensor)[batchAxis.getInt()];
  shape[batchAxis.getInt()] = length;
  Value column = b.reshape(realSamples(), {samples, 1});
  return b.reshape(b.broadcast(column, {samples, length / samples}), shape);
}

} // namespace gpipe
