#include "Quantization/HeldShares.h"

#include "nn/Collectives.h"

#include <numeric>

using namespace mlir;

namespace gpipe {

using nn::ShareAttr;

/// The same elements in other units, if those divide it.
static ShareAttr inUnitsOf(ShareAttr share, int64_t unit, int64_t divisor) {
  int64_t steps = unit / share.getUnit();
  if (share.getSize() % steps != 0 || share.getCount() % steps != 0 ||
      share.getFirst() % steps != 0)
    return {};
  return ShareAttr::get(share.getContext(), unit / divisor, share.getSize() / steps,
                        share.getCount() / steps, share.getFirst() / steps, share.getGroup(),
                        share.getRanks());
}

std::optional<HeldShares> HeldShares::of(nn::WeightOp weight, nn::EncodingAttr encoding) {
  nn::HoldingAttr holding = nn::kHolding.of(weight);
  ArrayRef<int64_t> whole = nn::wholeShapeOf(weight, nn::shapeOf(weight));
  if (whole.size() < 2 || weight.getPermutation())
    return std::nullopt;
  nn::Shape shape = stackedShape(whole);
  int across = encoding.getTransposed() ? 0 : 1;
  HeldShares held;
  held.whole = {shape[1 - across], shape[across]};
  if (!holding)
    return held;
  for (Attribute each : holding.getShares()) {
    auto share = cast<ShareAttr>(each);
    int axis = share.getUnit() % shape[1] == 0 ? 0 : 1;
    share = inUnitsOf(share, share.getUnit(), axis == 0 ? shape[1] : 1);
    if (axis == across)
      share = inUnitsOf(share, std::lcm(share.getUnit(), encoding.getGroup()), 1);
    if (!share || shape[axis] % (share.getUnit() * share.getSize()) != 0)
      return std::nullopt;
    held.cuts.push_back({share, axis != across, shape[across]});
    shape[axis] = shape[axis] / share.getSize() * share.getCount();
  }
  return shape == stackedShape(nn::shapeOf(weight)) ? std::optional(held) : std::nullopt;
}

nn::HoldingAttr HeldShares::forPart(int64_t elements) const {
  if (cuts.empty())
    return {};
  MLIRContext *context = cuts.front().share.getContext();
  SmallVector<Attribute> shares;
  for (auto [share, takesRows, columns] : cuts)
    shares.push_back(ShareAttr::get(context, share.getUnit() * (takesRows ? columns : 1) / elements,
                                    share.getSize(), share.getCount(), share.getFirst(),
                                    share.getGroup(), share.getRanks()));
  return nn::HoldingAttr::get(context,
                              DenseI64ArrayAttr::get(context, {whole[0], whole[1] / elements}),
                              ArrayAttr::get(context, shares));
}

} // namespace gpipe
