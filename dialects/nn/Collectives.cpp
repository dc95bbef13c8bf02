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

void noteShare(WeightOp part, WeightOp weight, ShareAttr share) {
  MLIRContext *context = part.getContext();
  HoldingAttr earlier = kHolding.of(weight);
  SmallVector<Attribute> shares(earlier ? earlier.getShares().getValue() : ArrayRef<Attribute>());
  shares.push_back(share);
  DenseI64ArrayAttr whole =
      earlier ? earlier.getWhole() : DenseI64ArrayAttr::get(context, shapeOf(weight));
  kHolding.set(part, HoldingAttr::get(context, whole, ArrayAttr::get(context, shares)));
}

} // namespace gpipe::nn
