// Writes `nn` ops as expressions.

#pragma once

#include "nn/NN.h"

#include "mlir/IR/Builders.h"

namespace gpipe::nn {

/// Infers result types, spells out NumPy's broadcasts, folds what it can, and tags what is left.
class Builder {
public:
  using Value = mlir::Value;
  using Ints = llvm::ArrayRef<int64_t>;

  /// Appends to `block`.
  Builder(mlir::Block *block, mlir::Location location)
      : builder(mlir::OpBuilder::atBlockEnd(block)), location(location) {}

  /// Inserts before `op`, with its location and tags.
  explicit Builder(mlir::Operation *op)
      : builder(op), location(op->getLoc()), phase(phaseOf(op)), origin(originOf(op)) {}

  mlir::OpBuilder builder;
  mlir::Location location;
  Phase phase = Phase::Forward;
  std::optional<int64_t> origin;

  /// Sees each op before it is folded. Code that builds from untrusted shapes verifies it here.
  std::function<void(mlir::Operation *)> inspect;

  /// Whether arithmetic that changes nothing stays, such as a division by a batch of 1. A model
  /// then has the same ops at every size.
  bool keepsIdleArithmetic = false;

  /// Inspects and tags an op that was just inserted.
  void tag(mlir::Operation *op);

  /// Creates and tags an op, without folding it.
  template <typename Op, typename... Args>
  Op create(Args &&...args) {
    auto op = builder.create<Op>(location, std::forward<Args>(args)...);
    tag(op);
    return op;
  }

  /// Creates an op of one result, or returns what it folds to.
  template <typename Op, typename... Args>
  Value make(Args &&...args) {
    return fold(create<Op>(std::forward<Args>(args)...));
  }

  /// Repeats an elementwise op on other operands, whose shape may differ from the original's.
  Value reapply(mlir::Operation *elementwise, mlir::ValueRange operands);

  /// Repeats an op that `RemapsAxes` on `operands`, which are its own transposed by `permutation`.
  Value reapplyTransposed(mlir::Operation *op, mlir::ValueRange operands, Ints permutation);
  /// Repeats the views that lead to `view` on `tensor`, in place of the tensor beneath them.
  Value viewLike(Value view, Value tensor);

  Value constant(mlir::DenseElementsAttr value);
  Value full(Ints shape, mlir::Type element, double value);
  Value fullLike(Value like, double value) { return full(shapeOf(like), elementOf(like), value); }
  Value integers(Ints values);
  /// Each element's position along `axis`.
  Value positions(Ints shape, int64_t axis, mlir::Type element);
  /// Widens the last axis of `labels` from 1 to `classes`, with true at each label.
  Value oneHot(Value labels, int64_t classes);

  Value unary(UnaryKind kind, Value input);
  Value binary(BinaryKind kind, Value lhs, Value rhs);
  Value add(Value lhs, Value rhs) { return binary(BinaryKind::Add, lhs, rhs); }
  Value sub(Value lhs, Value rhs) { return binary(BinaryKind::Sub, lhs, rhs); }
  Value mul(Value lhs, Value rhs) { return binary(BinaryKind::Mul, lhs, rhs); }
  Value div(Value lhs, Value rhs) { return binary(BinaryKind::Div, lhs, rhs); }
  Value add(Value lhs, double rhs) { return add(lhs, fullLike(lhs, rhs)); }
  Value sub(double lhs, Value rhs) { return sub(fullLike(rhs, lhs), rhs); }
  Value mul(Value lhs, double rhs) { return mul(lhs, fullLike(lhs, rhs)); }
  Value div(double lhs, Value rhs) { return div(fullLike(rhs, lhs), rhs); }
  Value compare(Predicate predicate, Value lhs, Value rhs);
  Value compare(Predicate predicate, Value lhs, double rhs) {
    return compare(predicate, lhs, fullLike(lhs, rhs));
  }
  Value select(Value condition, Value onTrue, Value onFalse);
  /// `value` where `condition` holds, and zero elsewhere.
  Value keepIf(Value condition, Value value) {
    return select(condition, value, fullLike(value, 0));
  }
  Value cast(Value input, mlir::Type element);

  Value reshape(Value input, Ints shape);
  Value transpose(Value input, Ints permutation);
  Value moveAxis(Value input, int64_t from, int64_t to);
  Value swapLastAxes(Value input) { return moveAxis(input, rankOf(input) - 1, rankOf(input) - 2); }
  /// Adds leading axes as needed.
  Value broadcast(Value input, Ints shape);
  Value slice(Value input, int64_t axis, int64_t start, int64_t size, int64_t step = 1);
  Value pad(Value input, int64_t axis, int64_t before, int64_t after);
  Value concat(mlir::ValueRange inputs, int64_t axis);
  Value gather(Value table, Value indices, int64_t axis);

  /// The reduced axes stay, with size 1.
  Value reduce(Reduction kind, Value input, Ints axes);
  Value reduceRows(Reduction kind, Value input) { return reduce(kind, input, rankOf(input) - 1); }
  Value meanOfRows(Value input);
  Value sumAll(Value input);
  Value matmul(Value lhs, Value rhs);
  Value routedMatmul(Value rows, Value matrices, Value experts);
  Value routedOuter(Value lhs, Value rhs, Value experts, int64_t count);
  /// The positions of each row's first `count` elements, once it is sorted.
  Value sort(Value rows, int64_t count, bool descending = false);
  Value reverse(Value input, int64_t axis) {
    return slice(input, axis, shapeOf(input)[axis] - 1, shapeOf(input)[axis], -1);
  }

  /// `input` has the shape that the kind of `call` takes.
  Value collective(CollectiveAttr call, Value input);
  Value collective(CollectiveKind kind, Group group, int64_t ranks, Value input) {
    return collective(
        CollectiveAttr::get(input.getContext(), kind, group, ranks, Reduction::Sum, Joins::None),
        input);
  }

  /// `vector`, shaped to broadcast along axis 1 of `image`.
  Value alongChannels(Value vector, Value image);
  /// Divides by the deviation, given a vector of the variances of axis 1.
  Value scaleToUnitVariance(Value centred, Value variance, double epsilon);
  Value normalizeChannels(Value image, Value mean, Value variance, double epsilon) {
    return scaleToUnitVariance(sub(image, alongChannels(mean, image)), variance, epsilon);
  }

  /// The result of an op that was just inserted, or what it folds to.
  Value fold(mlir::Operation *op);

private:
  void broadcastTogether(std::initializer_list<Value *> values);
};

/// The shape that NumPy's rules give, or nothing if the two do not fit together.
std::optional<Shape> broadcastShapes(llvm::ArrayRef<int64_t> lhs, llvm::ArrayRef<int64_t> rhs);

Shape invertPermutation(llvm::ArrayRef<int64_t> permutation);

/// Element `i` of the result is `values[permutation[i]]`.
Shape permute(llvm::ArrayRef<int64_t> values, llvm::ArrayRef<int64_t> permutation);

} // namespace gpipe::nn
