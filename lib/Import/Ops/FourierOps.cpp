// ONNX's DFT and STFT, as GEMMs. A long transform is split into two shorter ones, as by Cooley and
// Tukey, so its matrices stay small.

#include "Import/Node.h"
#include "Import/Ops/Compositions.h"

#include <numbers>

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// `imaginary` may be null, for zeros.
struct Complex {
  Complex map(function_ref<Value(Value)> apply) const {
    return {apply(real), imaginary ? apply(imaginary) : Value()};
  }

  Value real, imaginary;
};

/// exp(-2 pi i j k / period), for row j and column k. Its angles are reduced in integers.
Complex wavesOf(nn::Builder &b, int64_t rows, int64_t columns, int64_t period) {
  Type index = b.builder.getI64Type();
  Shape shape = checkedShape({rows, columns});
  Value turns =
      remainderOf(b, b.mul(b.positions(shape, 0, index), b.positions(shape, 1, index)), period);
  // From the nearest quarter of a turn, so that those are exact.
  Value quarters = b.div(b.add(b.mul(turns, 8), static_cast<double>(period)),
                         b.fullLike(turns, 2 * static_cast<double>(period)));
  Value rest = b.sub(b.mul(turns, 4), b.mul(quarters, static_cast<double>(period)));
  Value angles = b.mul(b.cast(rest, b.builder.getF32Type()),
                       std::numbers::pi / 2 / static_cast<double>(period));
  Value cosine = b.unary(UnaryKind::Cos, angles), sine = b.unary(UnaryKind::Sin, angles);
  auto cosineAfter = [&](int more) {
    Value own = b.add(quarters, more);
    auto has = [&](Value x, int bit) {
      return b.compare(Predicate::Ne, b.binary(BinaryKind::And, x, b.fullLike(x, bit)), 0);
    };
    Value size = b.select(has(own, 1), sine, cosine);
    return b.select(has(b.add(own, 1), 2), b.unary(UnaryKind::Neg, size), size);
  };
  return {cosineAfter(0), cosineAfter(1)};
}

Complex multiplyComplex(nn::Builder &b, Complex x, Complex y,
                        function_ref<Value(Value, Value)> times) {
  Complex result{times(x.real, y.real), times(x.real, y.imaginary)};
  if (!x.imaginary)
    return result;
  return {b.sub(result.real, times(x.imaginary, y.imaginary)),
          b.add(result.imaginary, times(x.imaginary, y.real))};
}

/// The first `count` frequencies of each row of a matrix.
Complex transformRows(nn::Builder &b, Complex x, int64_t count) {
  constexpr int64_t kLongestDirect = 512, kLargestPrime = 8192;
  int64_t rows = shapeOf(x.real)[0], length = shapeOf(x.real)[1], inner = 1;
  for (int64_t factor = 2; length > kLongestDirect && factor * factor <= length; ++factor)
    inner = length % factor == 0 ? factor : inner;
  if (inner == 1 && length > kLargestPrime)
    throw Error("its length has the prime factor ", length, ", which is above ", kLargestPrime);
  if (inner == 1)
    return multiplyComplex(b, x, wavesOf(b, length, count, length),
                           [&](Value lhs, Value rhs) { return b.matmul(lhs, rhs); });

  int64_t outer = length / inner;
  auto swapped = [&](Complex own, int64_t height, int64_t width) {
    return own.map([&](Value part) {
      return b.reshape(b.swapLastAxes(b.reshape(part, {rows, height, width})),
                       {rows * width, height});
    });
  };
  x = transformRows(b, swapped(x, outer, inner), outer);
  x = multiplyComplex(b, x.map([&](Value part) { return b.reshape(part, {rows, inner, outer}); }),
                      wavesOf(b, inner, outer, length),
                      [&](Value lhs, Value rhs) { return b.mul(lhs, rhs); });
  x = swapped(transformRows(b, swapped(x, inner, outer), inner), outer, inner);
  return x.map([&](Value part) { return b.slice(b.reshape(part, {rows, length}), 1, 0, count); });
}

Complex partsOf(nn::Builder &b, Value pairs) {
  int64_t last = rankOf(pairs) - 1, parts = shapeOf(pairs)[last];
  if ((parts != 1 && parts != 2) || sizeOf(pairs) == 0)
    throw Error("it needs elements, with a last axis of 1 for real numbers or 2 for complex ones");
  auto part = [&](int64_t number) { return dropAxis(b, b.slice(pairs, last, number, 1), last); };
  return {part(0), parts == 2 ? part(1) : Value()};
}

/// Along the last axis.
Complex transform(nn::Builder &b, Complex x, bool isOneSided) {
  Shape shape(shapeOf(x.real));
  int64_t length = shape.back();
  shape.back() = isOneSided ? length / 2 + 1 : length;
  x = x.map([&](Value part) { return b.reshape(part, {sizeOf(part) / length, length}); });
  return transformRows(b, x, shape.back()).map([&](Value part) { return b.reshape(part, shape); });
}

Value pairsOf(nn::Builder &b, Complex x) {
  int64_t rank = rankOf(x.real);
  return b.concat({insertAxis(b, x.real, rank), insertAxis(b, x.imaginary, rank)}, rank);
}

Value withLength(nn::Builder &b, Value rows, int64_t length) {
  int64_t last = rankOf(rows) - 1;
  return b.slice(b.pad(rows, last, 0, std::max<int64_t>(length - shapeOf(rows)[last], 0)), last, 0,
                 length);
}

Value fourier(Node &node, int64_t axis) {
  nn::Builder &b = node.b;
  int64_t last = rankOf(node.inputOfRank(0, 2)) - 2;
  axis = resolveAxis(axis, last + 2);
  if (axis > last)
    throw Error("its axis cannot be the last, which holds the parts of a number");
  bool isInverse = node.integer("inverse", 0) != 0, isOneSided = node.integer("onesided", 0) != 0;
  int64_t given = shapeOf(node.input(0))[axis];
  int64_t length =
      node.hasInput(1) ? node.knownInteger(1) : (isInverse && isOneSided ? 2 * given - 2 : given);
  if (length < 1 || length > INT32_MAX)
    throw Error("its length is ", length);
  Complex x = partsOf(b, node.floatInput(0)).map([&](Value part) {
    part = b.moveAxis(part, axis, last);
    if (!isInverse || !isOneSided)
      return withLength(b, part, length);
    // The frequencies that are left out mirror these, so the real part has each twice.
    Value number = b.positions(length, 0, b.builder.getI64Type()), twice = b.mul(number, 2);
    auto count = [&](Predicate predicate) {
      return b.cast(b.compare(predicate, twice, static_cast<double>(length)), elementOf(part));
    };
    Value times = b.add(count(Predicate::Le),
                        b.keepIf(b.compare(Predicate::Gt, number, 0), count(Predicate::Lt)));
    return b.mul(withLength(b, part, length), times);
  });
  auto conjugate = [&](Complex own) {
    return isInverse && own.imaginary ? Complex{own.real, b.unary(UnaryKind::Neg, own.imaginary)}
                                      : own;
  };
  x = conjugate(transform(b, conjugate(x), isOneSided && !isInverse)).map([&](Value part) {
    return b.moveAxis(isInverse ? b.mul(part, 1 / static_cast<double>(length)) : part, last, axis);
  });
  return isInverse && isOneSided ? insertAxis(b, x.real, last + 1) : pairsOf(b, x);
}

Value shortTimeFourier(Node &node) {
  nn::Builder &b = node.b;
  Value signal = node.floatInput(0);
  signal = rankOf(signal) == 2 ? insertAxis(b, signal, 2) : signal;
  int64_t step = node.knownInteger(1);
  int64_t length = node.hasInput(2) ? sizeOf(node.input(2)) : node.knownInteger(3);
  if (rankOf(signal) != 3 || step < 1 || length < 1 || length > shapeOf(signal)[1])
    throw Error("it cannot take frames of ", length, " by steps of ", step, " from ",
                formatShape(shapeOf(signal)));
  Shape frames{(shapeOf(signal)[1] - length) / step + 1, length};
  Type index = b.builder.getI64Type();
  Value places = b.add(b.mul(b.positions(frames, 0, index), static_cast<double>(step)),
                       b.positions(frames, 1, index));
  Complex x = partsOf(b, signal).map([&](Value part) {
    part = b.gather(part, places, 1);
    return node.hasInput(2) ? b.mul(part, node.floatInput(2)) : part;
  });
  return pairsOf(b, transform(b, x, node.integer("onesided", 1) != 0));
}

} // namespace

void addFourierHandlers(HandlerTable &table) {
  const char *limits = "No prime factor of the length is above 8,192";
  table.add("DFT", 17, [](Node &n) { return fourier(n, n.integer("axis", 1)); }, limits);
  table.add(
      "DFT", 20, [](Node &n) { return fourier(n, n.hasInput(2) ? n.knownInteger(2) : -2); },
      limits);
  table.add("STFT", 17, shortTimeFourier, limits);
}

} // namespace gpipe
