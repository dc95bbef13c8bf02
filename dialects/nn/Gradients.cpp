// The gradient rule of each `nn` op. In all of them `dy` is the gradient of the first result.

#include "nn/Builder.h"

#include <numbers>

using namespace mlir;

namespace gpipe::nn {

Value UnaryOp::buildGradient(Builder &b, unsigned, Value dy) {
  using enum UnaryKind;
  Value x = getInput(), y = getResult();
  switch (getKind()) {
  case Copy:
    return dy;
  case Neg:
    return b.unary(Neg, dy);
  case Abs: {
    Value magnitude = b.keepIf(b.compare(Predicate::Ne, x, 0), dy);
    Value negative = b.compare(Predicate::Lt, x, 0);
    return b.select(negative, b.unary(Neg, magnitude), magnitude);
  }
  case Relu:
    return b.keepIf(b.compare(Predicate::Gt, y, 0), dy);
  case Exp:
    return b.mul(dy, y);
  case Log:
    return b.div(dy, x);
  case Sqrt:
    return b.div(dy, b.mul(y, 2));
  case Tanh:
    return b.mul(dy, b.sub(1, b.mul(y, y)));
  case Erf:
    return b.mul(dy, b.mul(b.unary(Exp, b.unary(Neg, b.mul(x, x))), 2 * std::numbers::inv_sqrtpi));
  case Sigmoid:
    return b.mul(dy, b.mul(y, b.sub(1, y)));
  case Sin:
    return b.mul(dy, b.unary(Cos, x));
  case Cos:
    return b.mul(dy, b.unary(Neg, b.unary(Sin, x)));
  case Floor:
  case Ceil:
  case Round:
    return {};
  }
  llvm_unreachable("unknown unary kind");
}

Value BinaryOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  using enum BinaryKind;
  Value self = getOperand(operand), other = getOperand(1 - operand);
  switch (getKind()) {
  case Add:
    return dy;
  case Sub:
    return operand == 0 ? dy : b.unary(UnaryKind::Neg, dy);
  case Mul:
    return b.mul(dy, other);
  case Div:
    if (operand == 0)
      return b.div(dy, other);
    return b.unary(UnaryKind::Neg, b.mul(dy, b.div(getResult(), self)));
  case Pow: {
    // Both formulas give NaN where `other` is zero, and the true gradient there is zero.
    Value slope = operand == 0 ? b.mul(other, b.binary(Pow, self, b.add(other, -1)))
                               : b.mul(getResult(), b.unary(UnaryKind::Log, other));
    Value scaled = b.mul(dy, slope);
    return b.keepIf(b.compare(Predicate::Ne, other, 0), scaled);
  }
  case Rem:
    if (operand == 0)
      return dy;
    return b.mul(dy, b.unary(UnaryKind::Round, b.div(b.sub(getResult(), other), self)));
  case Max:
  case Min: {
    Value wins = b.compare(getKind() == Max ? Predicate::Gt : Predicate::Lt, self, other);
    Value tied = b.compare(Predicate::Eq, self, other);
    return b.select(wins, dy, b.keepIf(tied, b.mul(dy, 0.5)));
  }
  case And:
  case Or:
  case Xor:
    return {};
  }
  llvm_unreachable("unknown binary kind");
}

Value SelectOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  return operand == 1 ? b.keepIf(getCondition(), dy)
                      : b.select(getCondition(), b.fullLike(dy, 0), dy);
}

Value DetachOp::buildGradient(Builder &, unsigned operand, Value dy) {
  return operand == 1 ? dy : Value();
}

Value ReshapeOp::buildGradient(Builder &b, unsigned, Value dy) {
  return b.reshape(dy, shapeOf(getInput()));
}

Value TransposeOp::buildGradient(Builder &b, unsigned, Value dy) {
  return b.transpose(dy, invertPermutation(getPermutation()));
}

Value BroadcastOp::buildGradient(Builder &b, unsigned, Value dy) {
  return b.make<ReduceOp>(getInput().getType(), Reduction::Sum, dy);
}

/// Puts `step - 1` zeros between neighbours along `axis`.
static Value spread(Builder &b, Value tensor, int64_t axis, int64_t step) {
  Shape shape(shapeOf(tensor)), columns(shape);
  columns.insert(columns.begin() + axis + 1, 1);
  shape[axis] *= step;
  Value wide = b.reshape(b.pad(b.reshape(tensor, columns), axis + 1, 0, step - 1), shape);
  return b.slice(wide, axis, 0, shape[axis] - (step - 1));
}

Value SliceOp::buildGradient(Builder &b, unsigned, Value dy) {
  Shape before(getStarts());
  for (int64_t axis = 0; axis < rankOf(dy); ++axis) {
    int64_t step = getSteps()[axis], size = shapeOf(dy)[axis];
    if (step < 0) {
      dy = b.slice(dy, axis, size - 1, size, -1);
      before[axis] += (size - 1) * step;
    }
    if (std::abs(step) > 1)
      dy = spread(b, dy, axis, std::abs(step));
  }
  return b.make<PadOp>(getInput().getType(), dy, before);
}

Value PadOp::buildGradient(Builder &b, unsigned, Value dy) {
  return b.make<SliceOp>(getInput().getType(), dy, getBefore(), Shape(rankOf(dy), 1));
}

Value ConcatOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  auto axis = static_cast<int64_t>(getAxis());
  int64_t start = 0;
  for (Value earlier : getInputs().take_front(operand))
    start += shapeOf(earlier)[axis];
  return b.slice(dy, axis, start, shapeOf(getOperand(operand))[axis]);
}

Value GatherOp::buildGradient(Builder &b, unsigned, Value dy) {
  Value sums = b.make<ScatterAddOp>(getTable().getType(), dy, getIndices(), getAxis());
  if (IntegerAttr extent = kTableExtent.of(*this); extent && sums.getDefiningOp<ScatterAddOp>())
    kTableExtent.set(sums.getDefiningOp(), extent);
  return sums;
}

Value ScatterAddOp::buildGradient(Builder &b, unsigned, Value dy) {
  return b.make<GatherOp>(getUpdates().getType(), dy, getIndices(), getAxis());
}

Value ReduceOp::buildGradient(Builder &b, unsigned, Value dy) {
  if (getKind() == Reduction::Sum)
    return b.broadcast(dy, shapeOf(getInput()));
  Value isExtreme = b.cast(b.compare(Predicate::Eq, getInput(), getResult()), elementOf(dy));
  return b.mul(isExtreme, b.div(dy, b.make<ReduceOp>(getType(), Reduction::Sum, isExtreme)));
}

Value MatmulOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  return operand == 0 ? b.matmul(dy, b.swapLastAxes(getRhs()))
                      : b.matmul(b.swapLastAxes(getLhs()), dy);
}

Value RoutedMatmulOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  if (operand == 0)
    return b.routedMatmul(dy, b.swapLastAxes(getRhs()), getExperts());
  // In the order in which the matrices are stored, so that the transposes cancel.
  int64_t count = shapeOf(getRhs()).front();
  return getRhs().getDefiningOp<TransposeOp>()
             ? b.swapLastAxes(b.routedOuter(dy, getLhs(), getExperts(), count))
             : b.routedOuter(getLhs(), dy, getExperts(), count);
}

Value RoutedOuterOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  return operand == 0 ? b.routedMatmul(getRhs(), b.swapLastAxes(dy), getExperts())
                      : b.routedMatmul(getLhs(), dy, getExperts());
}

Value ScanOp::buildGradient(Builder &b, unsigned, Value dy) {
  int64_t last = rankOf(dy) - 1;
  return b.reverse(b.make<ScanOp>(b.reverse(dy, last)), last);
}

Value AttentionOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  constexpr unsigned kBias = 3;
  bool isBias = getBias() && operand == kBias;
  if (operand >= kBias && !isBias)
    return {};
  // One call gives all, so the first operand that asks builds it for the others. That is the last.
  for (Operation *user : getStatistics().getUsers())
    if (auto known = dyn_cast<AttentionGradOp>(user); known && known.getGradient() == dy)
      return known.getResult(operand);
  Phase asked = std::exchange(b.phase, Phase::InputGradient);
  auto gradients = b.create<AttentionGradOp>(
      getQuery().getType(), getKey().getType(), getValue().getType(),
      isBias ? getBias().getType() : Type(), getQuery(), getKey(), getValue(), getBias(), getMask(),
      getSegments(), getDropoutKeys(), getQuerySpans(), getKeySpans(), getResult(), getStatistics(),
      dy, getScores());
  b.phase = asked;
  return gradients.getResult(operand);
}

/// Builds the gradient of an operand of the convolution `op` as the convolution `Adjoint`.
template <typename Adjoint, typename Op>
static Value convolve(Builder &b, Op op, unsigned operand, Value first, Value second) {
  return b.make<Adjoint>(op->getOperand(operand).getType(), first, second, op.getWindow(),
                         op.getGroups());
}

Value ConvOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  return operand == 0 ? convolve<ConvInputGradOp>(b, *this, operand, dy, getFilter())
                      : convolve<ConvFilterGradOp>(b, *this, operand, getInput(), dy);
}

Value ConvInputGradOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  return operand == 0 ? convolve<ConvOp>(b, *this, operand, dy, getFilter())
                      : convolve<ConvFilterGradOp>(b, *this, operand, dy, getOutput());
}

Value ConvFilterGradOp::buildGradient(Builder &b, unsigned operand, Value dy) {
  return operand == 0 ? convolve<ConvInputGradOp>(b, *this, operand, getOutput(), dy)
                      : convolve<ConvOp>(b, *this, operand, getInput(), dy);
}

Value PoolOp::buildGradient(Builder &b, unsigned, Value dy) {
  return b.make<PoolGradOp>(getKind(), getInput(), dy, getWindow());
}

Value CollectiveOp::buildGradient(Builder &b, unsigned, Value dy) {
  using enum CollectiveKind;
  constexpr std::array kAdjoints{AllReduce,  AllGather, ReduceScatter, AllToAll,
                                 ToPrevious, ToNext,    PadPart,       TakePart};
  constexpr std::array kOtherEnds{Joins::None, Joins::Result, Joins::Input};
  CollectiveAttr call = getCall();
  if (call.getReduction() != Reduction::Sum)
    return {};
  return b.collective(CollectiveAttr::get(getContext(),
                                          kAdjoints[static_cast<size_t>(call.getKind())],
                                          call.getGroup(), call.getRanks(), Reduction::Sum,
                                          kOtherEnds[static_cast<size_t>(call.getJoins())]),
                      dy);
}

Value SoftmaxOp::buildGradient(Builder &b, unsigned, Value dy) {
  Value y = getResult();
  return b.mul(y, b.sub(dy, b.reduceRows(Reduction::Sum, b.mul(dy, y))));
}

Value NormalizeOp::buildGradient(Builder &b, unsigned, Value dy) {
  Value y = getResult();
  Value centred = b.sub(dy, b.meanOfRows(dy));
  return b.mul(b.sub(centred, b.mul(y, b.meanOfRows(b.mul(dy, y)))), getScale());
}

Value CrossEntropyOp::buildGradient(Builder &b, unsigned, Value dy) {
  Value probability = b.unary(UnaryKind::Exp, b.sub(getLogits(), getLogSumExp()));
  Value slope =
      b.sub(probability, b.cast(b.oneHot(getLabels(), shapeOf(getLogits()).back()), elementOf(dy)));
  Value scaled = b.mul(slope, dy);
  return b.keepIf(b.compare(Predicate::Ge, getLabels(), 0), scaled);
}

} // namespace gpipe::nn
