// One element of a tensor, as an expression in the variables of its position. It shows what a mask
// of any size is made of, without computing it.

#pragma once

#include "nn/Builder.h"
#include "nn/Numbers.h"

#include <deque>
#include <map>

namespace gpipe {

/// An offset, plus each variable times its step.
struct Affine {
  static constexpr int kMostVariables = 12;

  bool operator==(const Affine &) const = default;
  Affine operator+(Affine other) const;
  Affine operator*(int64_t factor) const;
  Affine operator-(const Affine &other) const { return *this + other * -1; }
  /// A bit for each variable that it depends on.
  unsigned variables() const;

  int64_t offset = 0;
  std::array<int64_t, kMostVariables> steps{};
};

/// A coordinate for each axis of a tensor.
using Point = llvm::SmallVector<Affine, 0>;

/// Equal terms are one object.
struct Term {
  enum class Kind : uint8_t {
    Number,
    /// An integer that is `index`.
    Index,
    /// That of `tensor` at `point`.
    Element,
    /// Likewise, but its operand is the coordinate on axis `code`.
    Entry,
    /// For these four, `code` is the op's kind, predicate or reduction.
    Unary,
    Binary,
    Compare,
    /// Over the one variable of `index`.
    Reduce,
    Select,
    Cast
  };

  bool is(nn::BinaryKind binary) const {
    return kind == Kind::Binary && code == static_cast<int>(binary);
  }
  bool isBoolean() const { return type.isInteger(1); }
  bool isFloat() const { return llvm::isa<mlir::FloatType>(type); }
  std::optional<double> value() const;

  Kind kind;
  mlir::Type type;
  int code = 0;
  nn::Number number;
  Affine index;
  mlir::Value tensor;
  Point point;
  llvm::SmallVector<const Term *, 3> operands;
  /// These follow from the others. A pure term reads no tensor but constants.
  unsigned variables = 0;
  bool isPure = true;
  mlir::LocationAttr location;
};

/// Makes terms over a set of variables, and folds them.
class Terms {
public:
  /// Pads, concatenations, lookups and reductions are spelt out only at points that depend on all
  /// the variables in `deepWith`.
  explicit Terms(unsigned deepWith = 0) : deepWith(deepWith) {}

  /// One that runs from 0 up to, and without, `size`. Nothing if there are too many.
  std::optional<int> addVariable(int64_t size);
  int64_t sizeOf(int variable) const { return sizes[variable]; }
  Affine along(int variable, int64_t step = 1) const;

  /// The coordinates of a row-major index, if each variable stays on one axis.
  std::optional<Point> split(const Affine &index, llvm::ArrayRef<int64_t> shape) const;

  /// What is too deep, or not elementwise, stays an `Element`.
  const Term *at(mlir::Value tensor, const Point &point);
  const Term *element(mlir::Value tensor, Point point);

  const Term *number(mlir::Type type, double value);
  const Term *index(mlir::Type type, const Affine &value);
  const Term *binary(nn::BinaryKind kind, const Term *x, const Term *y);
  const Term *compare(nn::Predicate predicate, const Term *x, const Term *y);
  const Term *select(const Term *condition, const Term *x, const Term *y);

  /// Rebuilds `term` with what `change` gives for its parts, where that is not null.
  const Term *replace(const Term *term, llvm::function_ref<const Term *(const Term *)> change);

  /// For a pure term, with a value for each variable.
  nn::Number evaluate(const Term *term, llvm::ArrayRef<int64_t> values);

  /// A tensor with an axis for each of `variables`, of size 1 where `term` does not depend on it.
  /// Null if views cannot express one of its elements.
  mlir::Value build(nn::Builder &b, const Term *term, llvm::ArrayRef<int> variables);

private:
  std::pair<int64_t, int64_t> rangeOf(const Affine &index) const;
  bool isWithin(const Affine &index, int64_t size) const;
  const Term *intern(Term term);
  const Term *fold(Term term);
  const Term *foldIndices(const Term &term);
  const Term *foldNeutral(const Term &term);
  const Term *expand(mlir::Operation *op, const Point &point);
  const Term *expandDeeply(mlir::Operation *op, const Point &point);
  const Term *inPart(mlir::Value part, const Point &point, llvm::ArrayRef<int64_t> before,
                     const Term *otherwise);
  const Term *fitConstant(mlir::Value constant, Point point);
  std::optional<Point> beneathView(mlir::Operation *view, const Point &point) const;
  nn::Number numberAt(mlir::Value constant, const Point &point, llvm::ArrayRef<int64_t> values);
  mlir::Value buildAnew(nn::Builder &b, const Term *term, llvm::ArrayRef<int> variables);
  mlir::Value buildElement(nn::Builder &b, mlir::Value tensor, const Point &point,
                           llvm::ArrayRef<int> variables) const;

  unsigned deepWith;
  /// How many ops the outermost call of `at` has spelt out, and how deep it is.
  int expanded = 0, depth = 0;
  llvm::SmallVector<int64_t> sizes;
  std::map<std::vector<int64_t>, Term> terms;
  std::map<const Term *, const Term *> expansions;
  llvm::DenseMap<mlir::Value, llvm::SmallVector<nn::Number>> constants;
  std::map<std::pair<const Term *, std::vector<int>>, mlir::Value> built;
};

} // namespace gpipe
