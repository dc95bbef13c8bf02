// The ops that read or write at indices, where the table or the indices are bounded.

#include "Import/Bounded/BoundedNode.h"
#include "Import/Ops/Compositions.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// Counts negative indices from the real end. One beyond that goes beyond the bound, and so is
/// reported.
Value withinCount(nn::Builder &b, Value indices, AxisSize size) {
  if (!size.count)
    return indices;
  indices = b.select(b.compare(Predicate::Lt, indices, 0), b.add(indices, size.count), indices);
  Value isValid = b.binary(BinaryKind::And, b.compare(Predicate::Ge, indices, 0),
                           b.compare(Predicate::Lt, indices, size.count));
  return b.select(isValid, indices, b.fullLike(indices, static_cast<double>(size.bound + 1)));
}

/// Likewise for the points that input 1 has along its last axis, from axis `first` of the table on.
Value pointsWithinCounts(BoundedNode &n, int64_t first) {
  Value points = asIndices(n.b, n.node.inputOfRank(1, 1));
  AxisSizes table = n.sizesOf(0);
  int64_t last = rankOf(points) - 1, depth = shapeOf(points)[last];
  if (n.sizesOf(1)[last].count || first < 0 || depth < 1 || first + depth > std::ssize(table))
    throw Error("indices of shape ", formatShape(shapeOf(points)), " do not fit its data");
  SmallVector<Value> columns;
  for (int64_t column = 0; column < depth; ++column)
    columns.push_back(withinCount(n.b, n.b.slice(points, last, column, 1), table[first + column]));
  return n.b.concat(columns, last);
}

/// Makes `indices` input 1, with `fill` where that is not live.
void setIndices(BoundedNode &n, Value indices, Value fill) {
  n.replace(1, indices);
  n.replace(1, n.sizes.filled(n.node.anyInput(1), fill));
}

/// For the ops whose indices have the table's rank. Returns the axis that they index.
int64_t fitElementsToTable(BoundedNode &n) {
  AxisSizes table = n.sizesOf(0), own = n.sizesOf(1);
  if (own.size() != table.size())
    throw Error("data and indices differ in rank");
  int64_t along = resolveAxis(n.node.integer("axis", 0), std::ssize(table));
  for (int64_t axis = 0; axis < std::ssize(table); ++axis)
    if (axis != along && own[axis].count && own[axis].bound > table[axis].bound)
      own[axis] = n.sizes.common(own[axis], table[axis]);
  n.resize(1, own);
  return along;
}

void boundedGather(BoundedNode &n) {
  int64_t axis = resolveAxis(n.node.integer("axis", 0), rankOf(n.node.input(0)));
  setIndices(n, withinCount(n.b, asIndices(n.b, n.node.input(1)), n.sizesOf(0)[axis]),
             n.sizes.countOf({0}));
  n.ignore(0, axis);
  n.runAndFollow();
}

void boundedGatherElements(BoundedNode &n) {
  int64_t axis = fitElementsToTable(n);
  setIndices(n, withinCount(n.b, asIndices(n.b, n.node.input(1)), n.sizesOf(0)[axis]),
             n.sizes.countOf({0}));
  n.give(n.runPlain(), n.sizesOf(1));
}

void boundedGatherPoints(BoundedNode &n) {
  int64_t shared = n.node.integer("batch_dims", 0);
  setIndices(n, pointsWithinCounts(n, shared), n.sizes.countOf({0}));
  AxisSizes own = n.sizesOf(1);
  int64_t depth = own.pop_back_val().bound;
  llvm::append_range(own, llvm::drop_begin(n.sizesOf(0), shared + depth));
  n.give(n.runPlain(), own);
}

/// Updates that are not live go to a further position on `axis`, which is then dropped.
void scatterBeside(BoundedNode &n, int64_t axis, ArrayRef<AxisSize> updates) {
  AxisSizes table = n.sizesOf(0), own = n.sizesOf(2);
  if (own.size() != updates.size())
    throw Error("its updates do not fit its indices");
  for (auto [size, wanted] : llvm::zip_equal(own, updates))
    size = {wanted.bound, n.sizes.common(size, wanted).count};
  n.resize(2, own);
  n.replace(0, n.b.pad(n.node.input(0), axis, 0, 1));
  n.give(n.runPlain(), table);
}

/// The further position would otherwise be what -1 means.
AxisSize alwaysCounted(BoundedNode &n, AxisSize size) {
  return {size.bound, n.sizes.countOf(size)};
}

void boundedScatterElements(BoundedNode &n) {
  int64_t axis = fitElementsToTable(n);
  AxisSize size = alwaysCounted(n, n.sizesOf(0)[axis]);
  setIndices(n, withinCount(n.b, asIndices(n.b, n.node.input(1)), size),
             n.sizes.countOf({size.bound}));
  scatterBeside(n, axis, n.sizesOf(1));
}

void boundedScatterPoints(BoundedNode &n) {
  Value points = pointsWithinCounts(n, 0);
  AxisSizes table = n.sizesOf(0), updates = n.sizesOf(1);
  int64_t last = rankOf(points) - 1, depth = updates.pop_back_val().bound;
  Value first = withinCount(n.b, n.b.slice(points, last, 0, 1), alwaysCounted(n, table[0]));
  Shape beside(depth, 0);
  beside[0] = table[0].bound;
  setIndices(n, n.b.concat({first, n.b.slice(points, last, 1, depth - 1)}, last),
             n.b.integers(beside));
  llvm::append_range(updates, llvm::drop_begin(table, depth));
  scatterBeside(n, 0, updates);
}

/// Its boxes and their images' numbers must have one bound.
void boundedRoiAlign(BoundedNode &n) {
  AxisSizes boxes = n.sizesOf(1), images = n.sizesOf(2);
  if (boxes.size() == 2 && images.size() == 1) {
    boxes[0] = images[0] = n.sizes.common(boxes[0], images[0]);
    n.resize(1, boxes);
    n.resize(2, images);
  }
  if (!n.node.anyInput(0).counts.empty())
    throw Error("the size of its images cannot depend on the data");
  Value result = n.runPlain();
  AxisSizes own = Sizes::of({result});
  own[0] = boxes[0];
  n.give(result, own);
}

} // namespace

void addBoundedIndexingHandlers(BoundedHandlers &table) {
  table["Gather"] = boundedGather;
  table["GatherElements"] = boundedGatherElements;
  table["GatherND"] = boundedGatherPoints;
  table["Scatter"] = table["ScatterElements"] = boundedScatterElements;
  table["ScatterND"] = boundedScatterPoints;
  table["RoiAlign"] = boundedRoiAlign;
  table["MaxPool"] = table["MaxUnpool"] = [](BoundedNode &n) {
    if (n.node.hasFurtherOutputs() || n.node.hasInput(1))
      throw Error("its flat indices cannot count through a size that depends on the data");
    n.runAndFollow();
  };
}

} // namespace gpipe
