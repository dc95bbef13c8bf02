#include "nn/Collectives.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace gpipe::nn {

static_assert(getMaxEnumValForGroup() + 1 == GPIPE_GROUPS &&
              getMaxEnumValForCollectiveKind() == GPIPE_PAD_PART &&
              getMaxEnumValForJoins() == GPIPE_JOINS_RESULT &&
              getMaxEnumValForReduction() == GPIPE_BY_MIN);

CollectiveOp collectiveBehind(Value value, CollectiveKind kind) {
  auto op = viewedTensor(value).getDefiningOp<CollectiveOp>();
  return op && op.getCall().getKind() == kind ? op : nullptr;
}

ShareAttr shareOf(Operation *op, Group group) {
  if (HoldingAttr holding = kHolding.of(op))
    for (auto share : holding.getShares().getAsRange<ShareAttr>())
      if (share.getGroup() == group)
        return share;
  return {};
}

std::optional<int> packingWithRows(Operation *op) {
  auto input = dyn_cast<InputOp>(op);
  StringRef name = input && input.getSource() == InputSource::Packing ? input.getName() : "";
  int number = 0;
  auto isPrefix = [&](StringRef prefix) { return name.consume_front(prefix); };
  if (llvm::any_of(std::array{names::kRowSamples, names::kRowPositions, names::kRowTokens,
                              names::kRowSlots, names::kRowSources, names::kRowDraws},
                   isPrefix) &&
      llvm::to_integer(name, number))
    return number;
  return std::nullopt;
}

ArrayRef<int64_t> wholeShapeOf(Operation *op, ArrayRef<int64_t> held) {
  HoldingAttr holding = kHolding.of(op);
  return holding ? holding.getWhole().asArrayRef() : held;
}

WeightOp createShare(OpBuilder &builder, WeightOp weight, ArrayRef<int64_t> shape,
                     ShareAttr share) {
  HoldingAttr earlier = kHolding.of(weight);
  SmallVector<Attribute> shares(earlier ? earlier.getShares().getValue() : ArrayRef<Attribute>());
  shares.push_back(share);
  auto part = cast<WeightOp>(builder.clone(*weight));
  part.getResult().setType(typeOf(weight).clone(shape));
  kHolding.set(part,
               HoldingAttr::get(builder.getContext(),
                                builder.getDenseI64ArrayAttr(wholeShapeOf(weight, shapeOf(weight))),
                                builder.getArrayAttr(shares)));
  return part;
}

} // namespace gpipe::nn
