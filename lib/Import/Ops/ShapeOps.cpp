// ONNX ops that make constants, ask about shapes, or rearrange whole axes.

#include "Import/Node.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::rankOf;
using nn::Shape;
using nn::shapeOf;

/// In the main graph, `value` is a stored tensor instead.
Value constant(Node &node) {
  nn::Builder &b = node.b;
  if (Value value = node.tensor("value"))
    return value;
  if (node.has("value_int"))
    return b.reshape(b.integers(node.integer("value_int")), {});
  if (std::optional<Shape> values = node.integers("value_ints"))
    return b.integers(*values);
  if (node.has("value_float"))
    return b.full({}, b.builder.getF32Type(), node.real("value_float", 0));
  if (!node.has("value_floats"))
    throw Error("strings and sparse tensors are not supported");
  SmallVector<float> values = node.reals("value_floats");
  auto type = RankedTensorType::get(static_cast<int64_t>(values.size()), b.builder.getF32Type());
  return b.constant(DenseElementsAttr::get(type, ArrayRef<float>(values)));
}

Value constantOfShape(Node &node) {
  Value value = node.tensor("value");
  if (!value)
    value = node.b.full({}, node.b.builder.getF32Type(), 0);
  return node.b.broadcast(node.b.reshape(value, {}), checkedShape(node.knownIntegers(0)));
}

Value range(Node &node) {
  constexpr double kLongest = 1 << 24;
  double start = node.knownScalar(0), step = node.knownScalar(2);
  double count = std::max(std::ceil((node.knownScalar(1) - start) / step), 0.0);
  if (!(count <= kLongest) || step == 0)
    throw Error("the range is endless, or longer than ", kLongest);
  Value steps = node.b.integers(llvm::to_vector(llvm::seq(static_cast<int64_t>(count))));
  Value offsets = node.b.mul(node.b.cast(steps, nn::elementOf(node.input(0))), node.input(2));
  return node.b.add(offsets, node.input(0));
}

Value shape(Node &node) {
  ArrayRef<int64_t> sizes = shapeOf(node.input(0));
  int64_t rank = rankOf(node.input(0));
  auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  int64_t start = bound(node.integer("start", 0)), end = bound(node.integer("end", rank));
  return node.b.integers(sizes.slice(start, std::max<int64_t>(end - start, 0)));
}

Value reshape(Node &node) {
  Value x = node.input(0);
  Shape asked = node.knownIntegers(1), sizes = asked;
  auto refuse = [&] {
    return Error("cannot reshape ", formatShape(shapeOf(x)), " to ", formatShape(asked));
  };
  int64_t *inferred = nullptr;
  for (auto [axis, size] : llvm::enumerate(sizes)) {
    if (size == 0 && node.integer("allowzero", 0) == 0) {
      if (axis >= shapeOf(x).size())
        throw refuse();
      size = shapeOf(x)[axis];
    } else if (size == -1 && !inferred) {
      inferred = &size;
      size = 1;
    }
  }
  if (int64_t rest = nn::product(checkedShape(sizes)); inferred && rest != 0)
    *inferred = nn::sizeOf(x) / rest;
  if (nn::product(sizes) != nn::sizeOf(x))
    throw refuse();
  return node.b.reshape(x, sizes);
}

Value flatten(Node &node) {
  Value x = node.input(0);
  int64_t axis = node.integer("axis", 1);
  if (axis != rankOf(x))
    axis = resolveAxis(axis, rankOf(x));
  return node.b.reshape(
      x, {nn::product(shapeOf(x).take_front(axis)), nn::product(shapeOf(x).drop_front(axis))});
}

Value squeeze(Node &node) {
  Value x = node.input(0);
  std::optional<Shape> named = node.integersFrom("axes", 1);
  Shape axes = resolveAxes(named.value_or(Shape{}), rankOf(x)), kept;
  for (auto [axis, size] : llvm::enumerate(shapeOf(x))) {
    bool dropped = axes.empty() ? size == 1 : llvm::is_contained(axes, static_cast<int64_t>(axis));
    if (!dropped)
      kept.push_back(size);
    else if (size != 1)
      throw Error("axis ", axis, " has size ", size, ", not 1");
  }
  return node.b.reshape(x, kept);
}

Value unsqueeze(Node &node) {
  Value x = node.input(0);
  Shape axes = node.integersFrom("axes", 1).value_or(Shape{}), sizes(shapeOf(x));
  axes = resolveAxes(axes, rankOf(x) + static_cast<int64_t>(axes.size()));
  llvm::sort(axes);
  for (int64_t axis : axes)
    sizes.insert(sizes.begin() + axis, 1);
  return node.b.reshape(x, sizes);
}

Value permuteAxes(Node &node) {
  Value x = node.input(0);
  Shape reversed(llvm::reverse(llvm::seq(rankOf(x))));
  Shape permutation = resolveAxes(node.integers("perm").value_or(reversed), rankOf(x));
  if (permutation.size() != reversed.size())
    throw Error("perm must name all ", rankOf(x), " axes");
  return node.b.transpose(x, permutation);
}

Value expand(Node &node) {
  Value x = node.input(0);
  return node.b.broadcast(x, commonShape(shapeOf(x), checkedShape(node.knownIntegers(1))));
}

Value tile(Node &node) {
  Value x = node.input(0);
  Shape repeats = node.knownIntegers(1), single, repeated, merged;
  if (repeats.size() != shapeOf(x).size())
    throw Error("it needs one repeat count for each axis");
  for (auto [size, count] : llvm::zip(shapeOf(x), repeats)) {
    single.append({1, size});
    repeated.append({count, size});
    merged.push_back(nn::product(checkedShape({count, size})));
  }
  return node.b.reshape(node.b.broadcast(node.b.reshape(x, single), checkedShape(repeated)),
                        merged);
}

Value concatenate(Node &node) {
  SmallVector<Value> inputs = node.allInputs();
  int64_t rank = rankOf(inputs.front());
  if (llvm::any_of(inputs, [&](Value input) { return rankOf(input) != rank; }))
    throw Error("its inputs differ in rank");
  return node.b.concat(inputs, resolveAxis(node.integer("axis"), rank));
}

/// Each element's column less its row.
Value diagonalsOf(nn::Builder &b, ArrayRef<int64_t> matrix) {
  Value column = b.positions(matrix, 1, b.builder.getI64Type());
  return b.sub(column, b.positions(matrix, 0, b.builder.getI64Type()));
}

Value eyeLike(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.input(0);
  if (rankOf(x) != 2)
    throw Error("its input is not a matrix");
  auto offset =
      static_cast<double>(std::clamp<int64_t>(node.integer("k", 0), -shapeOf(x)[0], shapeOf(x)[1]));
  Value eye = b.compare(nn::Predicate::Eq, diagonalsOf(b, shapeOf(x)), offset);
  return b.cast(eye, node.has("dtype") ? node.elementType("dtype") : nn::elementOf(x));
}

Value trilu(Node &node) {
  nn::Builder &b = node.b;
  Value x = node.inputOfRank(0, 2);
  Value diagonal = diagonalsOf(b, shapeOf(x).take_back(2));
  auto side = node.integer("upper", 1) != 0 ? nn::Predicate::Ge : nn::Predicate::Le;
  return b.keepIf(node.hasInput(1) ? b.compare(side, diagonal, node.input(1))
                                   : b.compare(side, diagonal, 0),
                  x);
}

/// The four sizes of the image, and then the block's.
std::array<int64_t, 5> blockedImage(Node &node) {
  ArrayRef<int64_t> shape = shapeOf(node.input(0));
  int64_t block = node.integer("blocksize");
  if (shape.size() != 4 || block < 1 || !llvm::isInt<16>(block))
    throw Error("it cannot take blocks of ", block, " from shape ", formatShape(shape));
  return {shape[0], shape[1], shape[2], shape[3], block};
}

Value depthToSpace(Node &node) {
  nn::Builder &b = node.b;
  auto [samples, channels, height, width, block] = blockedImage(node);
  int64_t depth = channels / (block * block);
  std::string mode = node.text("mode", "DCR");
  if (mode != "DCR" && mode != "CRD")
    throw Error("mode ", quote(mode), " is unknown");
  Value x = node.input(0);
  x = mode == "DCR" ? b.moveAxis(b.reshape(x, {samples, block, block, depth, height, width}), 3, 1)
                    : b.reshape(x, {samples, depth, block, block, height, width});
  return b.reshape(b.transpose(x, {0, 1, 4, 2, 5, 3}),
                   {samples, depth, height * block, width * block});
}

Value spaceToDepth(Node &node) {
  nn::Builder &b = node.b;
  auto [samples, channels, height, width, block] = blockedImage(node);
  Value x =
      b.reshape(node.input(0), {samples, channels, height / block, block, width / block, block});
  return b.reshape(b.transpose(x, {0, 3, 5, 1, 2, 4}),
                   {samples, channels * block * block, height / block, width / block});
}

} // namespace

void addShapeHandlers(HandlerTable &table) {
  table.add("Constant", 7, constant, "No strings or sparse tensors");
  table.add("ConstantOfShape", 9, constantOfShape);
  table.add("Range", 11, range);
  table.add("Shape", 7, shape);
  table.add("Size", 7,
            [](Node &n) { return n.b.reshape(n.b.integers(nn::sizeOf(n.input(0))), {}); });
  table.add("Reshape", 7, reshape);
  table.add("Flatten", 7, flatten);
  table.add("Squeeze", 7, squeeze);
  table.add("Unsqueeze", 7, unsqueeze);
  table.add("Transpose", 7, permuteAxes);
  table.add("Expand", 8, expand);
  table.add("Tile", 7, tile);
  table.add("Concat", 7, concatenate);
  table.add("EyeLike", 9, eyeLike);
  table.add("Trilu", 14, trilu);
  table.add("DepthToSpace", 7, depthToSpace);
  table.add("SpaceToDepth", 7, spaceToDepth);
}

} // namespace gpipe
