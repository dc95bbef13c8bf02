// ONNX ops that write into a tensor at given indices. `nn` can only add into zeros, so the others
// first settle which one update each target takes.

#include "Import/Ops/ScatterOps.h"

#include "Import/KnownValues.h"
#include "Import/Node.h"
#include "Import/Ops/Choices.h"
#include "Import/Ops/Compositions.h"
#include "nn/Numbers.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::BinaryKind;
using nn::Predicate;
using nn::rankOf;
using nn::Reduction;
using nn::Shape;
using nn::shapeOf;

constexpr int64_t kMostPairs = 1 << 26;
constexpr int64_t kMostListedRows = 1 << 16;

/// For each row, the sum of the updates that go to it.
Value sumByTarget(nn::Builder &b, Value updates, const Targets &targets) {
  Shape shape{targets.rows};
  llvm::append_range(shape, shapeOf(updates).drop_front(rankOf(targets.indices)));
  Type element = nn::elementOf(updates), real = b.builder.getF32Type();
  auto sumReals = [&](Value x) {
    return b.make<nn::ScatterAddOp>(RankedTensorType::get(shape, real), b.cast(x, real),
                                    targets.indices, 0);
  };
  if (nn::isFloat(updates))
    return sumReals(updates);
  if (element.isInteger(1))
    return b.cast(sumReals(updates), element);
  // Integers go a byte at a time, so that floats hold the sums exactly.
  constexpr double kBase = 256;
  Value total = b.full(shape, element, 0), weight = b.full({}, element, 1);
  for (int64_t place = 0; place < nn::bytesOf(element); ++place) {
    Value digit = b.binary(BinaryKind::And, updates, b.fullLike(updates, kBase - 1));
    total = b.add(total, b.mul(b.cast(sumReals(digit), element), weight));
    updates = b.div(b.sub(updates, digit), b.fullLike(digit, kBase));
    weight = b.mul(weight, kBase);
  }
  return total;
}

/// Whether no later update along the last axis has the same target. Each round looks at one bit of
/// the positions, highest first, and drops the updates that lack it where a rival has it.
Value isLastForTarget(nn::Builder &b, const Targets &targets) {
  ArrayRef<int64_t> shape = shapeOf(targets.indices);
  Value positions = b.positions(shape, std::ssize(shape) - 1, b.builder.getI64Type());
  Value alive = b.full(shape, b.builder.getI1Type(), 1);
  for (uint64_t bit = llvm::PowerOf2Ceil(shape.back()) / 2; bit > 0; bit /= 2) {
    Value mask = b.fullLike(positions, static_cast<double>(bit));
    Value hasBit = b.compare(Predicate::Ne, b.binary(BinaryKind::And, positions, mask), 0);
    Value claimed = sumByTarget(b, b.binary(BinaryKind::And, alive, hasBit), targets);
    Value keepsUp = b.compare(Predicate::Eq, hasBit, b.gather(claimed, targets.indices, 0));
    alive = b.binary(BinaryKind::And, alive, keepsUp);
  }
  return alive;
}

/// With constant targets, each row's source is known, and one lookup does it all.
Value overwriteKnownRows(nn::Builder &b, Value table, DenseElementsAttr targets, Value updates) {
  int64_t rows = shapeOf(table).front();
  Shape sources = nn::axisRange(0, rows);
  for (auto [index, target] : llvm::enumerate(targets.getValues<int64_t>())) {
    if (target < -rows || target >= rows)
      throw Error("an index is out of range");
    sources[target < 0 ? target + rows : target] = rows + static_cast<int64_t>(index);
  }
  Value both = b.concat({table, b.reshape(updates, {targets.size(), shapeOf(table).back()})}, 0);
  return b.gather(both, b.integers(sources), 0);
}

/// Gives each update the maximum, minimum or product of all that share its target.
Value combineRivals(nn::Builder &b, BinaryKind kind, Value targets, Value updates) {
  int64_t last = rankOf(targets) - 1;
  if (nn::sizeOf(updates) > kMostPairs / shapeOf(targets).back())
    throw Error("this reduction compares updates in pairs, and it has more than 2^26 of those");
  Value own = insertAxis(b, targets, last + 1);
  Value same = insertAxis(b, b.compare(Predicate::Eq, own, insertAxis(b, targets, last)), last + 2);
  Value rivals = insertAxis(b, updates, last), combined;
  if (kind == BinaryKind::Mul) {
    combined = multiplyAlong(b, b.select(same, rivals, b.fullLike(rivals, 1)), last + 1);
  } else {
    Reduction extreme = kind == BinaryKind::Max ? Reduction::Max : Reduction::Min;
    auto scalar = nn::typeOf(updates).clone(Shape{});
    Value neutral =
        b.constant(nn::toAttribute(scalar, nn::identityOf(extreme, nn::elementOf(updates))));
    combined = b.reduce(extreme, b.select(same, rivals, neutral), last + 1);
  }
  return dropAxis(b, combined, last + 1);
}

/// Writes `updates` into input 0, taken as a matrix.
Value scatter(Node &node, const Targets &targets, Value updates) {
  nn::Builder &b = node.b;
  Value data = node.input(0);
  if (nn::sizeOf(updates) == 0)
    return data;
  if (nn::sizeOf(data) == 0)
    throw Error("it cannot write into an empty tensor");
  Shape shape(shapeOf(targets.indices));
  shape.push_back(nn::sizeOf(data) / targets.rows);
  updates = b.reshape(updates, shape);
  Value table = b.reshape(data, {targets.rows, shape.back()});

  std::string reduction = node.text("reduction", "none");
  if (reduction == "add")
    return b.reshape(b.add(table, sumByTarget(b, updates, targets)), shapeOf(data));
  if (reduction != "none") {
    static const std::map<std::string, BinaryKind> kinds{
        {"mul", BinaryKind::Mul}, {"max", BinaryKind::Max}, {"min", BinaryKind::Min}};
    auto kind = kinds.find(reduction);
    if (kind == kinds.end())
      throw Error("reduction ", quote(reduction), " is unknown");
    Value combined = combineRivals(b, kind->second, targets.indices, updates);
    updates = b.binary(kind->second, b.gather(table, targets.indices, 0), combined);
  }
  return b.reshape(overwriteRows(b, table, targets, updates), shapeOf(data));
}

Value scatterElements(Node &node) {
  nn::Builder &b = node.b;
  Value data = node.input(0), indices = asIndices(b, node.input(1)), updates = node.input(2);
  int64_t axis = resolveAxis(node.integer("axis", 0), rankOf(data)), last = rankOf(data) - 1;
  if (rankOf(indices) != rankOf(data) || shapeOf(indices) != shapeOf(updates))
    throw Error("indices must have the rank of the data, and the shape of the updates");
  if (std::string reduction = node.text("reduction", "none");
      reduction == "none" || reduction == "add")
    if (Value result = putAtChoices(b, data, indices, updates, axis, reduction == "add"))
      return result;
  Value flat = flatIndex(b, coordinatesAlong(b, indices, axis), shapeOf(data), data);
  Targets targets{b.moveAxis(flat, axis, last), nn::sizeOf(data)};
  return scatter(node, targets, b.moveAxis(updates, axis, last));
}

/// Whether each element is known to be its own position on the first axis.
bool countsRows(Value coordinate) {
  KnownValues known(nullptr, /*trains=*/true);
  const KnownValues::Elements *elements = known.of(coordinate);
  if (!elements || elements->empty() || rankOf(coordinate) == 0)
    return false;
  size_t width = elements->size() / shapeOf(coordinate).front();
  return llvm::all_of(llvm::enumerate(*elements),
                      [&](auto x) { return std::cmp_equal(x.value().integer, x.index() / width); });
}

Value scatterNd(Node &node) {
  nn::Builder &b = node.b;
  Value data = node.input(0), indices = asIndices(b, node.inputOfRank(1, 1));
  int64_t depth = shapeOf(indices).back();
  if (depth < 1 || depth > rankOf(data))
    throw Error("indices of shape ", formatShape(shapeOf(indices)), " do not fit data of shape ",
                formatShape(shapeOf(data)));
  Shape expected(shapeOf(indices).drop_back());
  llvm::append_range(expected, shapeOf(data).drop_front(depth));
  if (shapeOf(node.input(2)) != ArrayRef(expected))
    throw Error("updates must have shape ", formatShape(expected));

  auto coordinates =
      llvm::map_to_vector(llvm::seq(depth), [&](int64_t x) { return columnOf(b, indices, x); });
  ArrayRef<int64_t> leading = shapeOf(data).take_front(depth);
  Value flat = flatIndex(b, coordinates, leading, data);
  // Exporters spell `x[arange(len(x)), i] = y` so. Targets then repeat only within a row.
  int64_t rows = countsRows(coordinates.front()) ? shapeOf(flat).front() : 1;
  Targets targets{b.reshape(flat, {rows, nn::sizeOf(flat) / rows}), nn::product(leading)};
  return scatter(node, targets, node.input(2));
}

/// Each sample's update is one run of positions, so the cache can look up what lands on it.
Value tensorScatter(Node &node) {
  nn::Builder &b = node.b;
  Value cache = node.inputOfRank(0, 2), update = node.input(1);
  int64_t axis = resolveAxis(node.integer("axis", -2), rankOf(cache));
  int64_t capacity = shapeOf(cache)[axis];
  Shape shape(shapeOf(cache));
  if (rankOf(update) == rankOf(cache))
    shape[axis] = std::min(shapeOf(update)[axis], capacity);
  if (axis == 0 || shapeOf(update) != ArrayRef(shape))
    throw Error("an update of shape ", formatShape(shapeOf(update)), " does not fit along axis ",
                axis, " of a cache of shape ", formatShape(shapeOf(cache)));
  std::string mode = node.text("mode", "linear");
  if (mode != "linear" && mode != "circular")
    throw Error("mode ", quote(mode), " is unknown");
  if (nn::sizeOf(update) == 0)
    return cache;

  int64_t length = shape[axis];
  Shape leading(shapeOf(cache).take_front(axis + 1)), perSample(leading.size(), 1);
  perSample.front() = leading.front();
  Value start = node.hasInput(2) ? b.reshape(asIndices(b, node.input(2)), perSample)
                                 : b.full(perSample, b.builder.getI64Type(), 0);
  if (mode == "circular")
    start = remainderOf(b, start, capacity);
  Value offset = b.sub(b.positions(leading, axis, b.builder.getI64Type()), start);
  if (mode == "circular")
    offset = remainderOf(b, b.add(offset, static_cast<double>(capacity)), capacity);
  Value written = isWithin(b, offset, length), source = b.keepIf(written, offset);
  if (mode == "linear") {
    // A run that leaves the cache becomes a lookup outside the update, which is reported.
    Value fits = isWithin(b, start, capacity - length + 1);
    source = b.select(fits, source, b.fullLike(source, static_cast<double>(length)));
  }
  Value moved = gatherPoints(b, update, coordinatesAlong(b, source, axis));
  leading.resize(rankOf(cache), 1);
  return b.select(b.reshape(written, leading), moved, cache);
}

} // namespace

Value overwriteRows(nn::Builder &b, Value table, const Targets &targets, Value updates) {
  auto known = targets.indices.getDefiningOp<nn::ConstantOp>();
  // Looking up constants folds, which shapes depend on. Looking up samples would hide the batch.
  if (known && table.getDefiningOp<nn::ConstantOp>() && updates.getDefiningOp<nn::ConstantOp>() &&
      std::max(targets.rows, nn::sizeOf(known)) <= kMostListedRows)
    return overwriteKnownRows(b, table, cast<DenseElementsAttr>(known.getValue()), updates);
  Value wins = insertAxis(b, isLastForTarget(b, targets), rankOf(targets.indices));
  Value written = sumByTarget(b, wins, targets);
  return b.select(written, sumByTarget(b, b.keepIf(wins, updates), targets), table);
}

void addScatterHandlers(HandlerTable &table) {
  const char *limits = "`mul`, `max` and `min` compare up to 2^26 pairs of updates";
  table.add("Scatter", 9, scatterElements);
  table.add("ScatterElements", 11, scatterElements, limits);
  table.add("ScatterND", 11, scatterNd, limits);
  table.add("TensorScatter", 24, tensorScatter);
}

} // namespace gpipe
