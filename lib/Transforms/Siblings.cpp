#include "Siblings.h"

#include "WideReaders.h"
#include "nn/Builder.h"
#include "nn/Collectives.h"
#include "nn/Loops.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

/// The parts of a split vocabulary are meant for different stages.
static bool readsPartOfVocabulary(Operation *gemm) {
  return shareOf(viewedTensor(gemm->getOperand(1)).getDefiningOp(), Group::Self) != nullptr;
}

std::vector<Siblings> findSiblings(Block &body, int64_t parts,
                                   function_ref<bool(Operation *)> suitable) {
  // Between two adapters' first factors lie a second factor and a frozen matrix.
  constexpr int64_t kFarthest = 3;
  struct Latest {
    size_t group;
    int64_t position;
  };
  Loops loops(body);
  std::vector<Siblings> groups;
  DenseMap<std::pair<Value, Type>, Latest> latest;
  int64_t position = 0, weights = 0;
  for (Operation &op : body) {
    position += isContraction(&op) ? 1 : 0;
    weights += isa<WeightOp>(op) ? sizeOf(op.getResult(0)) : 0;
    if (!isa<MatmulOp, LinearOp, QuantizedMatmulOp>(op) || rankOf(op.getResult(0)) != 2 ||
        loops.of(&op) || kChunkRows.isOn(&op) || readsPartOfVocabulary(&op) ||
        isReadWide(op.getResult(0)) || !suitable(&op))
      continue;
    Value input = op.getOperand(0);
    while (auto reshape = input.getDefiningOp<ReshapeOp>())
      input = reshape.getInput();
    auto [entry, isNew] = latest.try_emplace({input, op.getOperand(0).getType()});
    if (isNew || position - entry->second.position > kFarthest) {
      entry->second.group = groups.size();
      groups.emplace_back();
    }
    entry->second.position = position;
    groups[entry->second.group].push_back(&op);
  }
  std::erase_if(groups, [&](const Siblings &group) {
    int64_t own = 0;
    for (Operation *gemm : group)
      own += sizeOf(gemm->getOperand(1));
    return group.size() < 2 || std::ssize(group) * parts > position || own * parts > weights;
  });
  return groups;
}

void replaceByColumns(const Siblings &siblings, Value joined) {
  int64_t first = 0;
  for (Operation *gemm : siblings) {
    int64_t columns = shapeOf(gemm->getResult(0)).back();
    gemm->getResult(0).replaceAllUsesWith(nn::Builder(gemm).slice(joined, 1, first, columns));
    first += columns;
  }
}

Location locationOf(const Siblings &siblings) {
  SmallVector<Location> locations;
  for (Operation *gemm : siblings) {
    for (Operation *view = gemm->getOperand(1).getDefiningOp(); isView(view);
         view = view->getOperand(0).getDefiningOp())
      locations.push_back(view->getLoc());
    locations.push_back(gemm->getLoc());
  }
  return FusedLoc::get(siblings.front()->getContext(), locations);
}

} // namespace gpipe
