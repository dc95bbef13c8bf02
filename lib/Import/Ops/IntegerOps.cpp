// Ops on activations that are quantised to bytes.

#include "Import/Ops/Compositions.h"
#include "Import/Ops/Window.h"

#include <cmath>

using namespace mlir;

namespace gpipe {
namespace {

using nn::BinaryKind;
using nn::rankOf;
using nn::Reduction;
using nn::Shape;
using nn::shapeOf;

constexpr ElementType kUnsigned{'u', 1}, kSigned{'i', 1};
constexpr size_t kAbsent = 99;

/// Integers with their zero point, which broadcasts over them.
struct Steps {
  Value values, zeroPoint;
};

Value asFloats(nn::Builder &b, Value x) { return b.cast(x, b.builder.getF32Type()); }

/// Input `index` with its zero point, both moved into the range of `wanted`.
Steps bytesOf(Node &node, size_t index, size_t zeroPoint, ElementType wanted) {
  nn::Builder &b = node.b;
  ElementType own = node.declaredType(index);
  if (own != kUnsigned && own != kSigned)
    throw Error("input ", index, " must hold int8 or uint8, not ", own.name());
  Value values = node.input(index);
  Value zero =
      node.hasInput(zeroPoint) ? node.input(zeroPoint) : b.full({}, nn::elementOf(values), 0);
  if (own == wanted)
    return {values, zero};
  double shift = wanted == kUnsigned ? 128 : -128;
  return {b.add(values, shift), b.add(zero, shift)};
}

/// A vector with an element for each row, shaped to broadcast over a matrix.
Value forRows(nn::Builder &b, Value x) {
  return rankOf(x) == 1 && nn::sizeOf(x) > 1 ? b.reshape(x, {nn::sizeOf(x), 1}) : x;
}

/// The GEMM is of the bytes themselves, and the zero points multiply sums of those.
Value multiply(nn::Builder &b, Steps lhs, Steps rhs) {
  if (rankOf(lhs.values) < 2 || rankOf(rhs.values) < 2)
    throw Error("it needs matrices");
  if (shapeOf(lhs.values).back() == 0)
    throw Error("it has nothing to sum");
  Shape batch = commonShape(shapeOf(lhs.values).drop_back(2), shapeOf(rhs.values).drop_back(2));
  auto withBatch = [&](ArrayRef<int64_t> matrix) {
    Shape shape = batch;
    llvm::append_range(shape, matrix);
    return shape;
  };
  auto batched = [&](Value x) { return b.broadcast(x, withBatch(shapeOf(x).take_back(2))); };
  int64_t depth = shapeOf(lhs.values).back();
  Value left = rankOf(rhs.values) == 2
                   ? b.reshape(lhs.values, {nn::product(shapeOf(lhs.values).drop_back()), depth})
                   : batched(lhs.values);
  Value products = b.matmul(left, rankOf(rhs.values) == 2 ? rhs.values : batched(rhs.values));
  products = b.reshape(
      products, withBatch({shapeOf(lhs.values).drop_back().back(), shapeOf(rhs.values).back()}));
  Value columns = b.reduce(Reduction::Sum, rhs.values, rankOf(rhs.values) - 2);
  products = b.sub(products, b.mul(lhs.zeroPoint, columns));
  if (nn::uniformValue(rhs.zeroPoint) == 0.0)
    return products;
  Value rows = b.sub(b.reduceRows(Reduction::Sum, lhs.values),
                     b.mul(lhs.zeroPoint, static_cast<double>(depth)));
  return b.sub(products, b.mul(rhs.zeroPoint, rows));
}

/// The arguments are the places of the two matrices and of their zero points.
Value multiplyInputs(Node &node, size_t lhs, size_t lhsZero, size_t rhs, size_t rhsZero) {
  Steps left = bytesOf(node, lhs, lhsZero, kUnsigned);
  left.zeroPoint = forRows(node.b, left.zeroPoint);
  return multiply(node.b, left, bytesOf(node, rhs, rhsZero, kSigned));
}

/// For each tap of the window, what it reads of a channels-last image at each position.
SmallVector<Value> tapsOf(Node &node, Steps image, ArrayRef<int64_t> size) {
  nn::Builder &b = node.b;
  Window window(node, spaceOf(image.values), Shape(size));
  Shape space = window.slideOver(spaceOf(image.values));
  Value padded = b.sub(image.values, image.zeroPoint);
  for (int64_t axis = 0; axis < std::ssize(space); ++axis)
    padded = b.pad(padded, axis + 1, window.before[axis], window.after[axis]);
  SmallVector<Value> taps{b.add(padded, image.zeroPoint)};
  for (int64_t axis = 0; axis < std::ssize(space); ++axis)
    for (Value earlier : std::exchange(taps, {}))
      for (int64_t tap = 0; tap < size[axis]; ++tap)
        taps.push_back(b.slice(earlier, axis + 1, tap * window.dilations[axis], space[axis],
                               window.strides[axis]));
  return taps;
}

/// Channels last. Floats would not hold its sums exactly, so it is a GEMM on the windows.
Value convolveInputs(Node &node, size_t input, size_t inputZero, size_t weights,
                     size_t weightZero) {
  constexpr int64_t kMostTaps = 1024;
  nn::Builder &b = node.b;
  Steps image = bytesOf(node, input, inputZero, kUnsigned);
  Steps filter = bytesOf(node, weights, weightZero, kSigned);
  if (rankOf(image.values) < 3 || rankOf(filter.values) != rankOf(image.values))
    throw Error("it needs an image and a filter with the same spatial axes");
  image = {channelsLast(b, image.values), b.reshape(image.zeroPoint, {})};
  filter.values = channelsLast(b, filter.values);
  int64_t groups = node.integer("group", 1), outputs = shapeOf(filter.values).front();
  int64_t inputs = shapeOf(filter.values).back(), count = nn::product(spaceOf(filter.values));
  if (groups < 1 || outputs % groups != 0 || shapeOf(image.values).back() % groups != 0 ||
      shapeOf(image.values).back() / groups != inputs || count < 1 || count > kMostTaps)
    throw Error("its filter does not suit its input and groups, or has over ", kMostTaps, " taps");
  SmallVector<Value> taps = tapsOf(node, image, spaceOf(filter.values));
  Shape shape(shapeOf(taps.front()));
  int64_t pixels = nn::product(ArrayRef(shape).drop_back()), width = outputs / groups;
  shape.back() = outputs;
  for (Value &tap : taps)
    tap = b.reshape(tap, {pixels, groups, inputs});
  Value matrices = b.swapLastAxes(b.reshape(filter.values, {groups, width, count * inputs}));
  Value zeros = b.reshape(b.broadcast(filter.zeroPoint, outputs), {groups, 1, width});
  if (inputs > 1)
    return b.reshape(b.moveAxis(multiply(b, {b.moveAxis(b.concat(taps, 2), 1, 0), image.zeroPoint},
                                         {matrices, zeros}),
                                0, 1),
                     shape);
  Value centred = b.moveAxis(b.sub(matrices, zeros), 1, 0), sum;
  for (auto [number, tap] : llvm::enumerate(taps)) {
    Value term =
        b.mul(b.sub(tap, image.zeroPoint), b.slice(centred, 0, static_cast<int64_t>(number), 1));
    sum = sum ? b.add(sum, term) : term;
  }
  return b.reshape(sum, shape);
}

Value roundToBytes(nn::Builder &b, Value steps, Value zeroPoint, ElementType type) {
  double lowest = type == kSigned ? -128 : 0;
  steps = b.add(b.unary(nn::UnaryKind::Round, steps), asFloats(b, zeroPoint));
  steps = b.binary(BinaryKind::Max, steps, b.fullLike(steps, lowest));
  steps = b.binary(BinaryKind::Min, steps, b.fullLike(steps, lowest + 255));
  return b.cast(steps, b.builder.getI32Type());
}

/// The node's result, whose zero point is that input. Without one it has the type of input `like`.
Value asResult(Node &node, Value steps, size_t zeroPoint, size_t like = 0) {
  ElementType type = node.declaredType(node.hasInput(zeroPoint) ? zeroPoint : like);
  if (type != kUnsigned && type != kSigned)
    throw Error("it cannot quantise to ", type.name());
  node.outputs[0].element = type;
  return roundToBytes(node.b, steps,
                      node.hasInput(zeroPoint) ? node.input(zeroPoint) : node.b.fullLike(steps, 0),
                      type);
}

/// Returns its scale too.
std::pair<Steps, Value> quantizeByRange(nn::Builder &b, Value x) {
  auto extreme = [&](Reduction kind, BinaryKind combine) {
    // Rows first, which threads can share, in the kernel that computes them.
    Value rows = rankOf(x) > 1 ? b.reduceRows(kind, x) : x;
    Value all = b.reshape(b.reduceRows(kind, b.reshape(rows, nn::sizeOf(rows))), {});
    return b.binary(combine, all, b.fullLike(all, 0));
  };
  Value least = extreme(Reduction::Min, BinaryKind::Min);
  Value range = b.sub(extreme(Reduction::Max, BinaryKind::Max), least);
  Value scale = b.select(b.compare(nn::Predicate::Eq, range, 0), b.fullLike(range, 1),
                         b.div(range, b.fullLike(range, 255)));
  Value zero = roundToBytes(b, b.div(b.sub(0, least), scale), b.fullLike(scale, 0), kUnsigned);
  return {{roundToBytes(b, b.div(x, scale), zero, kUnsigned), zero}, scale};
}

Value dynamicQuantize(Node &node) {
  auto [steps, scale] = quantizeByRange(node.b, node.floatInput(0));
  node.outputs.resize(std::max<size_t>(node.outputs.size(), 3));
  node.outputs[0].element = kUnsigned;
  node.outputs[1] = {.tensor = scale, .element = ElementType{'f', 4}};
  node.outputs[2] = {.tensor = steps.zeroPoint, .element = kUnsigned};
  return steps.values;
}

Value withType(Node &node, ElementType type, Value result) {
  node.outputs[0].element = type;
  return result;
}

Value scaledWithBias(Node &node, Value sums, Value scale, size_t bias) {
  Value scaled = node.b.mul(asFloats(node.b, sums), scale);
  return withType(node, {'f', 4},
                  node.hasInput(bias) ? node.b.add(scaled, node.input(bias)) : scaled);
}

Value dynamicMatmul(Node &node) {
  auto [steps, scale] = quantizeByRange(node.b, node.floatInput(0));
  return scaledWithBias(node, multiply(node.b, steps, bytesOf(node, 1, 3, kSigned)),
                        node.b.mul(scale, node.floatInput(2)), 4);
}

/// For the ops whose inputs are two tensors and then the result, each with a scale and a zero
/// point.
Value requantize(Node &node, Value sums, size_t resultScale = 6) {
  nn::Builder &b = node.b;
  Value scale = b.mul(forRows(b, node.floatInput(1)), node.floatInput(4));
  scale = b.div(scale, node.floatInput(resultScale));
  return asResult(node, b.mul(asFloats(b, sums), scale), resultScale + 1);
}

Value linearConv(Node &node) {
  Value sums = convolveInputs(node, 0, 2, 3, 5);
  return channelsFirst(node.b,
                       requantize(node, node.hasInput(8) ? node.b.add(sums, node.input(8)) : sums));
}

Value linearGemm(Node &node) {
  nn::Builder &b = node.b;
  auto matrix = [&](size_t index, ElementType type, const char *transposed) {
    Steps steps = bytesOf(node, index, index + 2, type);
    if (rankOf(steps.values) != 2)
      throw Error("input ", index, " is not a matrix");
    if (node.integer(transposed, 0) != 0)
      steps.values = b.swapLastAxes(steps.values);
    return steps;
  };
  Steps lhs = matrix(0, kUnsigned, "transA");
  Value sums = multiply(b, lhs, matrix(3, kSigned, "transB"));
  sums = b.mul(asFloats(b, node.hasInput(6) ? b.add(sums, node.input(6)) : sums),
               node.real("alpha", 1));
  return node.hasInput(7)
             ? requantize(node, sums, 7)
             : scaledWithBias(node, sums, b.mul(node.floatInput(1), node.floatInput(4)), kAbsent);
}

/// The floats of input `index`, whose scale and zero point follow it.
Value realsOf(Node &node, size_t index) {
  nn::Builder &b = node.b;
  Value steps = node.input(index);
  if (node.hasInput(index + 2))
    steps = b.sub(steps, node.input(index + 2));
  return b.mul(asFloats(b, steps), node.floatInput(index + 1));
}

/// An op on `count` tensors that computes in floats.
Value throughFloats(Node &node, const char *op, size_t count,
                    ArrayRef<Node::Attribute> attributes = {}) {
  if (node.integer("channels_last", 0) != 0)
    throw Error("channels_last is not supported");
  SmallVector<Value> operands;
  for (size_t number = 0; number < count; ++number)
    operands.push_back(realsOf(node, 3 * number));
  Value result = node.call(op, operands, attributes);
  return asResult(node, node.b.div(result, node.floatInput(3 * count)), 3 * count + 1);
}

Value linearConcat(Node &node) {
  SmallVector<Value> parts{realsOf(node, 2)};
  for (size_t index = 5; node.hasInput(index); index += 3)
    parts.push_back(realsOf(node, index));
  Value joined = node.call("Concat", parts, {{"axis", node.integer("axis")}});
  return asResult(node, node.b.div(joined, node.floatInput(0)), 1);
}

} // namespace

void addIntegerHandlers(HandlerTable &table) {
  constexpr ElementType kInt32{'i', 4};
  table.add("DynamicQuantizeLinear", 11, dynamicQuantize);
  table.add(
      "MatMulInteger", 10,
      [=](Node &n) { return withType(n, kInt32, multiplyInputs(n, 0, 2, 1, 3)); }, "No vectors");
  table.add("ConvInteger", 10, [=](Node &n) {
    return withType(n, kInt32, channelsFirst(n.b, convolveInputs(n, 0, 2, 1, 3)));
  });
  table.add(
      "QLinearMatMul", 10, [](Node &n) { return requantize(n, multiplyInputs(n, 0, 2, 3, 5)); },
      "No vectors");
  table.add("QLinearConv", 10, linearConv);

  table.add("com.microsoft.DynamicQuantizeMatMul", 1, dynamicMatmul);
  table.add("com.microsoft.MatMulIntegerToFloat", 1, [](Node &n) {
    return scaledWithBias(n, multiplyInputs(n, 0, 4, 1, 5),
                          n.b.mul(forRows(n.b, n.floatInput(2)), n.floatInput(3)), 6);
  });
  table.add("com.microsoft.QGemm", 1, linearGemm);
  table.add("com.microsoft.QLinearConcat", 1, linearConcat);
  table.add("com.microsoft.QLinearAdd", 1, [](Node &n) { return throughFloats(n, "Add", 2); });
  table.add("com.microsoft.QLinearMul", 1, [](Node &n) { return throughFloats(n, "Mul", 2); });
  table.add("com.microsoft.QLinearSigmoid", 1,
            [](Node &n) { return throughFloats(n, "Sigmoid", 1); });
  table.add("com.microsoft.QLinearLeakyRelu", 1, [](Node &n) {
    return throughFloats(n, "LeakyRelu", 1, {{"alpha", n.real("alpha", 0.01F)}});
  });
  table.add(
      "com.microsoft.QLinearGlobalAveragePool", 1,
      [](Node &n) { return throughFloats(n, "GlobalAveragePool", 1); }, "Channels first");

  // `QuantizedWeights` has replaced those that it can.
  for (const char *op : {"com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"})
    table.add(
        op, 1, [](Node &) -> Value { throw Error("it is not supported inside a function"); },
        "A stored matrix, without `g_idx`");
}

} // namespace gpipe
