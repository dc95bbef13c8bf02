#include "Passes.h"
#include "Quantization/HeldShares.h"
#include "Views/Layout.h"
#include "gpipe/contract.h"
#include "nn/Builder.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_ENCODEWEIGHTSPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// The tensors that hold a matrix, or some of its rows. `zeroPoints` may be null.
struct Parts {
  Value codes, scales, zeroPoints;
};

Value dequantize(nn::Builder &b, const Parts &parts, int64_t bits) {
  Value codes = parts.codes;
  int64_t rows = shapeOf(codes)[0], columns = shapeOf(codes)[1] * 8 / bits;
  if (bits == 4) {
    Value bytes = b.reshape(codes, {rows, columns / 2, 1});
    Value isLow =
        b.compare(Predicate::Eq, b.positions({rows, columns / 2, 2}, 2, elementOf(codes)), 0);
    bytes = b.broadcast(bytes, shapeOf(isLow));
    codes = b.select(isLow, b.binary(BinaryKind::And, bytes, b.fullLike(bytes, 15)),
                     b.div(bytes, b.fullLike(bytes, 16)));
  }
  int64_t groups = shapeOf(parts.scales)[1];
  auto byGroup = [&](Value x) { return b.reshape(x, {rows, groups, 1}); };
  Value steps = b.reshape(b.cast(codes, elementOf(parts.scales)), {rows, groups, columns / groups});
  steps =
      parts.zeroPoints ? b.sub(steps, byGroup(parts.zeroPoints)) : b.add(steps, -(1 << (bits - 1)));
  return b.reshape(b.mul(steps, byGroup(parts.scales)), {rows, columns});
}

class WeightEncoder {
public:
  explicit WeightEncoder(WeightOp weight) : weight(weight), encoding(kEncoding.of(weight)) {}

  /// Returns false if a rank's share cuts through groups, and so stays floats.
  bool run() {
    kEncoding.removeFrom(weight);
    std::optional<HeldShares> shares = HeldShares::of(weight, encoding);
    if (!shares) {
      weight.setName(nameOf(PartName::kValues));
      weight.setRole(WeightRole::Frozen);
      weight.setRoundable(true);
      return false;
    }
    rows = stackedShape(shapeOf(weight))[encoding.getTransposed()];
    columns = stackedShape(shapeOf(weight))[!encoding.getTransposed()];
    nn::Builder b(weight);
    auto add = [&](const char *name, Type storage, int64_t elements) -> Value {
      Type element = isa<FloatType>(storage) ? elementOf(weight) : b.builder.getI32Type();
      auto part = b.create<WeightOp>(RankedTensorType::get({rows, columns / elements}, element),
                                     WeightRole::Frozen, nameOf(name), DenseI64ArrayAttr());
      setStorage(part, storage);
      if (HoldingAttr holding = shares->forPart(elements))
        kHolding.set(part, holding);
      return part;
    };
    parts = {add(PartName::kCodes, b.builder.getIntegerType(8, false), 8 / encoding.getBits()),
             add(PartName::kScales, encoding.getScales(), encoding.getGroup())};
    if (Type storage = encoding.getZeroPoints())
      parts.zeroPoints = add(PartName::kZeroPoints, storage, encoding.getGroup());

    for (OpOperand *reader : readersOf(weight))
      readDirectly(*reader);
    // For any other readers.
    Value held = dequantize(b, parts, encoding.getBits());
    weight.replaceAllUsesWith(encoding.getTransposed() ? b.swapLastAxes(held)
                                                       : b.reshape(held, shapeOf(weight)));
    return true;
  }

private:
  std::string nameOf(const char *part) {
    return PartName{weight.getName().str(), static_cast<int>(encoding.getBits()),
                    encoding.getTransposed(), part}
        .text();
  }

  /// Whether `view` is the transpose of the matrix as it is held. Nothing unless it is that, or the
  /// matrix itself.
  std::optional<bool> orientationOf(Value view) {
    ArrayRef<int64_t> shape = shapeOf(weight);
    if (rankOf(view) < 2 || sizeOf(view) != sizeOf(weight) || !hasLayout(view))
      return std::nullopt;
    if (shapeOf(view).take_back(2) == shape.take_back(2) &&
        layoutOf(view) == Layout::contiguous(sizeOf(weight)))
      return encoding.getTransposed();
    int64_t height = shape.drop_back().back(), width = shape.back();
    if (shapeOf(view).take_back(2) == ArrayRef{width, height} &&
        layoutOf(view) ==
            Layout(0, {{product(shape.drop_back(2)), height * width}, {width, 1}, {height, width}}))
      return !encoding.getTransposed();
    return std::nullopt;
  }

  void readDirectly(OpOperand &reader) {
    Operation *op = reader.getOwner();
    std::optional<bool> isTransposed = orientationOf(reader.get());
    if (!isTransposed || op->getNumResults() != 1 || sizeOf(op->getResult(0)) == 0)
      return;
    nn::Builder b(op);
    bool isStack = rankOf(reader.get()) > 2;
    if ((isStack ? isa<RoutedMatmulOp>(op) : isa<MatmulOp>(op)) && reader.getOperandNumber() == 1) {
      op->getResult(0).replaceAllUsesWith(b.make<QuantizedMatmulOp>(
          op->getResult(0).getType(), op->getOperand(0), parts.codes, parts.scales,
          parts.zeroPoints, isStack ? op->getOperand(2) : Value(), encoding.getBits(),
          *isTransposed));
    } else if (auto lookup = dyn_cast<GatherOp>(op);
               lookup && !isStack && lookup.getAxis() == 0 && !*isTransposed) {
      Value indices = b.reshape(lookup.getIndices(), sizeOf(lookup.getIndices()));
      auto find = [&](Value table) {
        Value entries = table ? b.gather(table, indices, 0) : nullptr;
        if (entries)
          setStorage(entries.getDefiningOp(), storageOf(table));
        return entries;
      };
      Parts found{find(parts.codes), find(parts.scales), find(parts.zeroPoints)};
      lookup.replaceAllUsesWith(
          b.reshape(dequantize(b, found, encoding.getBits()), shapeOf(lookup)));
    }
  }

  WeightOp weight;
  EncodingAttr encoding;
  /// Of the matrix as it is held.
  int64_t rows = 0, columns = 0;
  Parts parts;
};

struct EncodeWeights : impl::EncodeWeightsPassBase<EncodeWeights> {
  void runOnOperation() override {
    llvm::SetVector<StringRef> floats;
    for (auto model : getOperation().getOps<ModelOp>()) {
      for (WeightOp weight : llvm::to_vector(model.getOps<WeightOp>()))
        if (StringRef name = weight.getName();
            kEncoding.isOn(weight) && !WeightEncoder(weight).run())
          floats.insert(name);
      eraseDeadOps(*model.getBody());
    }
    if (!floats.empty())
      addNote(getOperation(),
              ("Note: the ranks' shares of '" + floats.front() + "' and " +
               Twine(floats.size() - 1) +
               " more quantised matrices cut through their groups, so those are held as floats.")
                  .str());
  }
};

} // namespace
} // namespace gpipe
