// ONNX's TopK, as one pass over the input for each result. A pass keeps one value and one position
// for each row, so memory does not grow with the product of k and the axis.

#include "Import/Node.h"
#include "Import/Ops/Compositions.h"
#include "nn/Numbers.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::BinaryKind;
using nn::Predicate;
using nn::Reduction;
using nn::shapeOf;

constexpr int64_t kMostResults = 1024;

/// The positions of the `count` best in each row, best first. Of equals, the earlier comes first.
Value rankBest(nn::Builder &b, Value keys, int64_t count, Reduction kind) {
  int64_t last = nn::rankOf(keys) - 1, length = shapeOf(keys).back();
  Value positions = b.positions(shapeOf(keys), last, b.builder.getI64Type());
  Value beyond = b.fullLike(positions, 2 * static_cast<double>(length));
  if (nn::isFloat(keys)) {
    // NaN counts as infinity, and is placed so that it ranks above that in a tie.
    Value isNumber = b.compare(Predicate::Eq, keys, keys),
          later = b.add(positions, static_cast<double>(length));
    keys = b.select(isNumber, keys, b.fullLike(keys, INFINITY));
    positions = kind == Reduction::Max ? b.select(isNumber, later, positions)
                                       : b.select(isNumber, positions, later);
  }
  Value worst =
      b.constant(nn::toAttribute(nn::typeOf(keys), nn::identityOf(kind, nn::elementOf(keys))));
  Value remains = b.full(shapeOf(keys), b.builder.getI1Type(), 1);
  SmallVector<Value> found;
  while (std::ssize(found) < count) {
    Value best = b.reduceRows(kind, b.select(remains, keys, worst));
    Value tied = b.binary(BinaryKind::And, remains, b.compare(Predicate::Eq, keys, best));
    found.push_back(b.reduceRows(Reduction::Min, b.select(tied, positions, beyond)));
    Value later =
        b.binary(BinaryKind::And, b.compare(Predicate::Gt, positions, found.back()), tied);
    Value worse = b.compare(kind == Reduction::Max ? Predicate::Lt : Predicate::Gt, keys, best);
    remains = b.binary(BinaryKind::Or, worse, later);
  }
  return remainderOf(b, b.concat(found, last), length);
}

Value topK(Node &node, int64_t count) {
  nn::Builder &b = node.b;
  Value x = node.input(0);
  int64_t last = nn::rankOf(x) - 1, axis = resolveAxis(node.integer("axis", -1), last + 1);
  if (count < 0 || count > shapeOf(x)[axis])
    throw Error("it cannot take ", count, " of ", shapeOf(x)[axis], " elements");
  if (count > kMostResults)
    throw Error("k is ", count, ", and at most ", kMostResults, " is supported");

  Value indices;
  if (count == 0) {
    indices = b.cast(b.slice(x, axis, 0, 0), b.builder.getI64Type());
  } else {
    Value keys = b.moveAxis(x, axis, last);
    Reduction kind = node.integer("largest", 1) != 0 ? Reduction::Max : Reduction::Min;
    indices = b.moveAxis(rankBest(b, keys, count, kind), last, axis);
  }
  if (node.outputs.size() > 1)
    node.outputs[1].tensor = indices;
  return gatherPoints(b, x, coordinatesAlong(b, indices, axis));
}

} // namespace

void addTopKHandlers(HandlerTable &table) {
  table.add("TopK", 7, [](Node &n) { return topK(n, n.integer("k")); });
  table.add(
      "TopK", 10, [](Node &n) { return topK(n, n.knownInteger(1)); },
      "k is known at compile time, and at most 1,024");
}

} // namespace gpipe
