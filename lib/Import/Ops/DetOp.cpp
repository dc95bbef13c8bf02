// ONNX's Det, by Gaussian elimination with partial pivoting, unrolled.

#include "Import/Node.h"
#include "Import/Ops/Compositions.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::Predicate;
using nn::shapeOf;

constexpr int64_t kMostRows = 64;

Value determinant(Node &node) {
  nn::Builder &b = node.b;
  Value matrix = node.inputOfRank(0, 2);
  int64_t down = nn::rankOf(node.floatInput(0)) - 2, across = down + 1;
  if (shapeOf(matrix)[down] != shapeOf(matrix)[across] || shapeOf(matrix)[down] > kMostRows)
    throw Error("it needs square matrices of at most ", kMostRows, " rows, not ",
                formatShape(shapeOf(matrix)));
  nn::Shape stack(shapeOf(matrix).drop_back(2));
  Value result = b.full(stack, nn::elementOf(matrix), 1);
  auto firstColumn = [&](Value x) { return b.slice(x, across, 0, 1); };
  for (int64_t rest = shapeOf(matrix)[down] - 1; rest >= 0; --rest) {
    Value sizes = b.unary(nn::UnaryKind::Abs, firstColumn(matrix));
    Value chosen = positionOfExtreme(b, nn::Reduction::Max, sizes, down);
    Value isChosen =
        b.compare(Predicate::Eq, b.positions(shapeOf(sizes), down, nn::elementOf(chosen)), chosen);
    Value pivotRow = b.reduce(nn::Reduction::Sum, b.keepIf(isChosen, matrix), down);
    Value pivot = firstColumn(pivotRow), negated = b.unary(nn::UnaryKind::Neg, pivot);
    Value factor = b.select(b.compare(Predicate::Eq, chosen, 0), pivot, negated);
    result = b.mul(result, b.reshape(factor, stack));

    // The first row takes the chosen one's place.
    Value others = b.slice(b.select(isChosen, b.slice(matrix, down, 0, 1), matrix), down, 1, rest);
    Value singular = b.compare(Predicate::Eq, pivot, 0);
    Value divisor = b.select(singular, b.fullLike(pivot, 1), pivot);
    Value reduced = b.sub(others, b.mul(b.div(firstColumn(others), divisor), pivotRow));
    matrix = b.slice(reduced, across, 1, rest);
  }
  return result;
}

} // namespace

void addDetHandlers(HandlerTable &table) { table.add("Det", 11, determinant, "Up to 64 rows"); }

} // namespace gpipe
