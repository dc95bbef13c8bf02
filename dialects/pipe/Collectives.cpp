// Answers questions about the launches that involve other ranks.

#include "nn/Collectives.h"
#include "pipe/Pipe.h"

using namespace mlir;

namespace gpipe::pipe {

ArrayRef<int64_t> wholeShapeOf(GlobalOp global) {
  return nn::wholeShapeOf(global, cast<ShapedType>(global.getType()).getShape());
}

SmallVector<nn::PartAttr, 1> partsOf(GlobalOp global) {
  if (ArrayAttr parts = nn::kParts.of(global))
    return llvm::to_vector<1>(parts.getAsRange<nn::PartAttr>());
  auto shape =
      DenseI64ArrayAttr::get(global.getContext(), cast<ShapedType>(global.getType()).getShape());
  return {nn::PartAttr::get(global.getContext(), global.getTensorNameAttr(), shape,
                            global.getPermutationAttr(), nn::kHolding.of(global))};
}

nn::CollectiveAttr collectiveOf(LaunchOp launch, const SymbolTable &routines) {
  auto library = routines.lookup<LibraryOp>(launch.getRoutineAttr().getAttr());
  auto call = library ? dyn_cast<CollectiveCallAttr>(library.getParameters()) : nullptr;
  return call ? call.getCall() : nullptr;
}

bool isAsynchronous(LaunchOp launch, const SymbolTable &routines) {
  nn::CollectiveAttr call = collectiveOf(launch, routines);
  return call && nn::involvesOthers(call.getKind());
}

bool isExchange(LaunchOp launch, const SymbolTable &routines) {
  auto loop = routines.lookup<LoopOp>(launch.getRoutineAttr().getAttr());
  return loop && loop.getSteps().getExperts() > 0;
}

bool waitsForOthers(FragmentOp fragment, const SymbolTable &routines) {
  return llvm::any_of(fragment.getOps<LaunchOp>(),
                      [&](LaunchOp x) { return waitsForOthers(x, routines); });
}

bool waitsForOthers(LaunchOp launch, const SymbolTable &routines) {
  if (auto loop = routines.lookup<LoopOp>(launch.getRoutineAttr().getAttr()))
    return loop.getSteps().getExperts() > 0 ||
           llvm::any_of(loop.getOps<LaunchOp>(),
                        [&](LaunchOp inner) { return waitsForOthers(inner, routines); });
  return isAsynchronous(launch, routines);
}

bool gathersGlobal(LaunchOp launch, const SymbolTable &routines) {
  if (launch.getNumOperands() != 1 || !launch.getOperand(0).getDefiningOp<UseOp>())
    return false;
  nn::CollectiveAttr call = collectiveOf(launch, routines);
  return call && call.getKind() == nn::CollectiveKind::AllGather;
}

Operation *firstReaderOf(LaunchOp launch) {
  Operation *first = &launch->getBlock()->back();
  for (Operation *reader : launch->getUsers())
    first = reader->isBeforeInBlock(first) ? reader : first;
  return first;
}

DenseMap<Attribute, int> firstReadsOf(FragmentOp fragment) {
  DenseMap<Attribute, int> reads;
  int launches = 0;
  for (Operation &op : *fragment.getBody()) {
    auto launch = dyn_cast<LaunchOp>(op);
    launches += launch && !launch.getJoins();
    for (Value input : op.getOperands())
      if (auto use = input.getDefiningOp<UseOp>())
        reads.try_emplace(use.getGlobalAttr(), std::max(launches - 1, 0));
  }
  return reads;
}

nn::Group contributorsTo(LaunchOp accumulation) {
  return contributorsTo(
      accumulation, accumulation->getParentOfType<ProgramOp>().getRanksIn(nn::Group::Tensor) > 1);
}

nn::Group contributorsTo(Operation *op, bool hasTensorAxis) {
  using enum nn::Group;
  bool isSplit = !hasTensorAxis || nn::shareOf(op, Tensor);
  nn::Group copies = nn::copiesOf(op);
  if (nn::shareOf(op, copies))
    return isSplit ? Self : Tensor;
  if (isSplit)
    return copies;
  return copies == Data ? Stage : ExpertStage;
}

} // namespace gpipe::pipe
