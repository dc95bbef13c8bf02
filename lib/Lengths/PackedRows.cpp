#include "Lengths/PackedRows.h"

#include "Support/Errors.h"
#include "Views/Layout.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// A tensor as [before, outer, between, inner, after], where the outer and the inner are its
/// samples and its positions in their order. One that it lacks has size 1.
struct TokenAxes {
  TokenAxes(Value tensor, TokenStrides strides, int64_t samples) {
    Run ofSamples{strides.sample == 0 ? 1 : samples, strides.sample};
    Run ofPositions{strides.position == 0 ? 1 : strides.length, strides.position};
    arePositionsOuter = strides.position > strides.sample;
    Run outer = arePositionsOuter ? ofPositions : ofSamples;
    Run inner = arePositionsOuter ? ofSamples : ofPositions;
    inner.stride = inner.stride == 0 ? outer.stride : inner.stride;
    shape = {sizeOf(tensor) / outer.size / outer.stride, outer.size,
             outer.stride / inner.size / inner.stride, inner.size, inner.stride};
  }

  int64_t tokens() const { return shape[1] * shape[3]; }

  static constexpr std::array<int64_t, 5> kTokensFirst{1, 3, 0, 2, 4};
  Shape shape;
  bool arePositionsOuter;
};

/// Indices may be computed on any stage, so they belong to no node.
Location nowhere(nn::Builder &b) { return b.builder.getUnknownLoc(); }

} // namespace

PackedRows::PackedRows(ModelOp model, int number, PackingAttr packing)
    : number(number), capacity(packing.getCapacity()), model(model), packing(packing),
      samples(model.getMicroBatchSizeAttr().getInt()) {}

Value PackedRows::input(std::string_view kind, ArrayRef<int64_t> shape, int bits,
                        const std::string &more) {
  std::string name = concat(kind, number, more);
  Value &known = inputs[name];
  auto b = OpBuilder::atBlockBegin(model.getBody());
  if (!known)
    known =
        b.create<InputOp>(b.getUnknownLoc(), RankedTensorType::get(shape, b.getIntegerType(bits)),
                          InputSource::Packing, name, b.getI64IntegerAttr(0), IntegerAttr());
  return known;
}

Value PackedRows::positionsLike(nn::Builder &b, Value like) {
  Shape column(rankOf(like), 1);
  column.front() = capacity;
  return b.reshape(input(names::kRowPositions, capacity), column);
}

Value PackedRows::keepWithin(nn::Builder &b, Value packed, int64_t shift, int64_t length) {
  Value position = b.add(positionsLike(b, packed), static_cast<double>(shift));
  Value hasBegun = b.compare(Predicate::Ge, position, 0);
  Value isWithin = b.binary(BinaryKind::And, hasBegun,
                            b.compare(Predicate::Lt, position, static_cast<double>(length)));
  return b.keepIf(isWithin, packed);
}

Value PackedRows::spans(int64_t length) {
  return input(names::kSpans, {samples + 1, 3}, 32, concat("/", length));
}

Value PackedRows::indices(nn::Builder &b, int64_t sampleStep, int64_t positionStep, int64_t length,
                          int64_t shift) {
  Value &known = knownIndices[{sampleStep, positionStep, length, shift}];
  if (known)
    return known;
  llvm::SaveAndRestore location(b.location, nowhere(b));
  if (sampleStep != 0)
    known = b.mul(input(names::kRowSamples, capacity), static_cast<double>(sampleStep));
  if (positionStep == 0)
    return known;
  Value position = b.add(input(names::kRowPositions, capacity), static_cast<double>(shift));
  if (shift - packing.getMargin() < 0)
    position = b.binary(BinaryKind::Max, position, b.fullLike(position, 0));
  if (packing.getLength() + packing.getMargin() + shift > length)
    position =
        b.binary(BinaryKind::Min, position, b.fullLike(position, static_cast<double>(length - 1)));
  position = b.mul(position, static_cast<double>(positionStep));
  return known = known ? b.add(known, position) : position;
}

Value PackedRows::pack(nn::Builder &b, Value whole, TokenStrides strides, int64_t shift) {
  Shape shape = packedShape(whole, strides, samples, capacity);
  if (std::optional<double> uniform = uniformValue(whole); uniform && isFloat(whole))
    return b.full(shape, elementOf(whole), *uniform);
  if (strides.isAbsent() || uniformValue(whole)) {
    for (auto [axis, size] : llvm::enumerate(ArrayRef(shape).drop_front()))
      whole = b.slice(whole, static_cast<int64_t>(axis), 0, size);
    return b.broadcast(whole, shape);
  }

  TokenAxes axes(whole, strides, samples);
  Value tokens = b.transpose(b.reshape(whole, axes.shape), TokenAxes::kTokensFirst);
  int64_t innerStep = 1, outerStep = axes.shape[3];
  int64_t sampleStep = axes.arePositionsOuter ? innerStep : outerStep;
  Value index = indices(b, strides.sample == 0 ? 0 : sampleStep,
                        strides.position == 0 ? 0 : outerStep + innerStep - sampleStep,
                        strides.length, shift);
  // Dropout's counters are cheaper to compute than to look up.
  if (strides.sample == 0 && viewedTensor(whole).getDefiningOp<IotaOp>() && hasLayout(whole) &&
      layoutOf(whole) == Layout::contiguous(sizeOf(whole))) {
    Value start = b.mul(b.cast(index, elementOf(whole)), static_cast<double>(strides.position));
    return b.reshape(b.add(b.slice(tokens, 0, 0, 1), b.reshape(start, {capacity, 1, 1, 1, 1})),
                     shape);
  }
  Value table = b.reshape(tokens, {axes.tokens(), sizeOf(whole) / axes.tokens()});
  // Each dropout reads the same keys, through views of its own.
  bool isOfSource = hasLayout(table) && isSource(viewedTensor(table).getDefiningOp());
  if (isOfSource)
    for (GatherOp known : sourceLookups)
      if (viewedTensor(known.getTable()) == viewedTensor(table) && known.getIndices() == index &&
          known.getTable().getType() == table.getType() &&
          layoutOf(known.getTable()) == layoutOf(table))
        return b.reshape(known, shape);
  Value result = b.gather(table, index, 0);
  if (auto gather = result.getDefiningOp<GatherOp>(); gather && isOfSource)
    sourceLookups.push_back(gather);
  return b.reshape(result, shape);
}

Value PackedRows::lookUp(nn::Builder &b, Value packed, Value rows) const {
  Value result = b.gather(b.reshape(packed, {capacity, sizeOf(packed) / capacity}), rows, 0);
  if (auto gather = result.getDefiningOp<GatherOp>())
    kTableExtent.set(gather, b.builder.getI64IntegerAttr(rowsExtent(number)));
  return result;
}

Value PackedRows::repack(nn::Builder &b, Value packed, PackedRows &from, int64_t length,
                         int64_t shift) {
  if (&from == this && shift == 0)
    return packed;
  int64_t all = from.packing.getLength();
  Value &rows = knownRows[{from.number, length, shift}];
  if (llvm::SaveAndRestore location(b.location, nowhere(b)); !rows)
    rows = b.gather(b.reshape(from.rowsOfTokens(b, all), samples * all),
                    indices(b, samples > 1 ? all : 0, 1, length, shift), 0);
  Shape shape(shapeOf(packed));
  shape.front() = capacity;
  return b.reshape(from.lookUp(b, packed, rows), shape);
}

Value PackedRows::rowsOfTokens(nn::Builder &b, int64_t length) {
  return b.slice(input(names::kRows, {samples, packing.getLength()}), 1, 0, length);
}

Value PackedRows::unpack(nn::Builder &b, Value packed, Value rows, Value whole,
                         TokenStrides strides) {
  if (strides.isAbsent())
    return b.reshape(lookUp(b, packed, rows), shapeOf(whole));
  TokenAxes axes(whole, strides, samples);
  Value tokens = lookUp(b, packed, axes.arePositionsOuter ? b.swapLastAxes(rows) : rows);
  tokens = b.reshape(tokens, permute(axes.shape, TokenAxes::kTokensFirst));
  return b.reshape(b.transpose(tokens, invertPermutation(TokenAxes::kTokensFirst)), shapeOf(whole));
}

} // namespace gpipe
